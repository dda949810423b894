"""Every rank builds the same seeded model twice, shards one, and compares it with the other."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import assert_equal, assert_same_storage, relative_error, weight
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import float8
from float8 import Float8Tensor, Recipe

GRANULARITIES = "tensor", "row", "block"
# On two ranks: seams between blocks, seams through blocks, and uneven shards.
WIDTHS = 256, 300, 301


def device_type():
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


def line():
    return init_device_mesh(device_type(), (dist.get_world_size(),))


def mlp(width, device=None):
    model = nn.Sequential(nn.Linear(144, width, device=device), nn.Tanh(), nn.Linear(width, 132, device=device))
    for layer in model[::2]:  # rows and columns differ in size, so that a wrong scale shows
        layer.weight.data *= torch.rand_like(layer.weight[:, :1]).exp() * torch.rand_like(layer.weight[0]).exp() / 2
    return model


def quantized(model, recipe):
    static = {"0.weight": 0.02, "2.weight": 0.01} if recipe.activations == "static" else None
    float8.quantize_(model, recipe, input_scales=static)
    return model


def tensor_parallel(model, mesh, **options):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}, **options)


def assert_shards_of(sharded, whole):
    assert isinstance(sharded, DTensor) and type(sharded.to_local()) is Float8Tensor
    gathered = sharded.full_tensor()
    assert type(gathered) is Float8Tensor
    assert_same_storage(torch.empty_like(whole).copy_(gathered), whole)


def assert_same_function(model, single):
    x = torch.randn(5, 144, device=device_type(), requires_grad=True)
    outputs = [each(x) for each in (model, single)]
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
    gradients = []
    for output in outputs:
        output.square().sum().backward()
        gradients.append(x.grad)
        x.grad = None
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def fsdp_matches_one_process(recipe, width):
    single = quantized(mlp(width).to(device_type()), recipe)
    model = copy.deepcopy(single)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=line())
    for _ in range(2):  # FSDP gathers into new buffers the first time only
        assert_same_function(model, single)
    assert_shards_of(model[0].weight, single[0].weight)
    assert model[0].weight.to_local()._qdata.numel() <= math.ceil(width / dist.get_world_size()) * 144


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("width", WIDTHS)
def test_fsdp(pools, granularity, width):
    pools[2].run(fsdp_matches_one_process, Recipe(granularity), width)


@pytest.mark.parametrize("activations", ["dynamic", "static"])
def test_fsdp_with_quantized_activations(pools, activations):
    pools[2].run(fsdp_matches_one_process, Recipe("block", activations), 301)


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_fsdp_with_an_empty_shard(pools, granularity):
    pools[4].run(fsdp_matches_one_process, Recipe(granularity), 9)


class Product(nn.Module):
    def __init__(self, w):
        super().__init__()
        self.weight = nn.Parameter(w, requires_grad=False)

    def forward(self, x):
        assert type(self.weight) is Float8Tensor
        return x @ self.weight.mT


def fsdp_takes_any_layout(granularity):
    for shape, dim in (((4, 30, 40), 0), ((3, 30, 40), 0), ((3, 30, 40), 1), ((41, 30), 0), ((30, 40), 1)):
        for transposed in (False, True):
            options = {"granularity": granularity, "activations": "static"}
            w = weight(*shape[:-2], shape[-1], shape[-2], **options).mT if transposed else weight(*shape, **options)
            w._input_scale.mul_(torch.rand_like(w._input_scale) + 1)
            model = fully_shard(Product(w), mesh=line(), shard_placement_fn=lambda _, dim=dim: Shard(dim))
            x = torch.randn(*shape[:-2], 5, shape[-1])
            for _ in range(2):
                torch.testing.assert_close(model(x), x @ w.mT, rtol=1e-4, atol=1e-4)
                model.reshard()


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_fsdp_with_experts_transposed_weights_and_other_dimensions(pools, granularity):
    pools[2].run(fsdp_takes_any_layout, granularity)


class GatheredBytes(TorchDispatchMode):
    sizes = ()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "allgather" in str(op) or "all_gather_into" in str(op):
            self.sizes += (args[op.namespace == "c10d"].nbytes,)
        return op(*args, **(kwargs or {}))


def fsdp_sends_fp8_and_frees_it():
    for rows, expected in ((300, (150 * (256 + 4),)), (301, (151 * 4, 151 * 256))):
        model = fully_shard(Product(weight(rows, 256)), mesh=line())
        with GatheredBytes() as gathered:
            model.unshard()
        assert gathered.sizes == expected
        whole = model.weight
        model.reshard()
        assert whole._qdata.untyped_storage().size() == 0


def test_fsdp_gathers_one_byte_for_each_value(pools):
    pools[2].run(fsdp_sends_fp8_and_frees_it)


class Scratch(Product):
    def generate(self):
        w = self.weight
        return w.new_zeros(4, 256), nn.functional.pad(w, (0, 0, 0, 2)), w.chunk(2)[0].recipe, w.T.is_contiguous()


def code_that_fsdp_runs_is_not_taken_for_fsdp():
    with torch.device(device_type()):  # a mode stands between FSDP and the weight
        model = fully_shard(Scratch(weight(300, 256, granularity="block", device=device_type())), mesh=line())
    assert type(model.weight.to_local()) is Float8Tensor
    register_fsdp_forward_method(model, "generate")
    zeros, padded, recipe, is_contiguous = model.generate()
    assert type(zeros) is type(padded) is torch.Tensor
    assert recipe == Recipe("block") and not is_contiguous


def test_a_method_that_fsdp_wraps_gets_dense_scratch_memory(pools):
    pools[1].run(code_that_fsdp_runs_is_not_taken_for_fsdp)


def lora_trains_as_on_one_process(granularity):
    import peft
    from architectures import build

    single = build("llama", intermediate_size=151).to(device_type())
    float8.quantize_(single, Recipe(granularity))
    single = peft.get_peft_model(single, peft.LoraConfig(r=4, target_modules="all-linear"))
    model, batch = copy.deepcopy(single), torch.randint(3, 100, (2, 8), device=device_type())
    fully_shard(model.base_model.model.model.layers[0], mesh=line())
    fully_shard(model, mesh=line())
    own = batch.chunk(dist.get_world_size())[dist.get_rank()]
    for each, tokens in ((single, batch), (model, own)):
        optimizer = torch.optim.SGD([parameter for parameter in each.parameters() if parameter.requires_grad], lr=0.5)
        for _ in range(3):
            each(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    for (name, sharded), whole in zip(model.named_parameters(), single.parameters(), strict=True):
        if "base_layer" in name:
            assert_shards_of(sharded, whole)
        else:
            assert whole.any()
            torch.testing.assert_close(sharded.full_tensor(), whole, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("granularity", ["row", "block"])
def test_lora_training_under_fsdp(pools, granularity):
    pools[2].run(lora_trains_as_on_one_process, granularity)


def fsdp_policies():
    single, x = quantized(mlp(301).to(device_type()), Recipe()), torch.randn(5, 144, device=device_type())
    offload = CPUOffloadPolicy(pin_memory=device_type() == "cuda")
    precision = MixedPrecisionPolicy(torch.bfloat16)
    model = fully_shard(copy.deepcopy(single), mesh=line(), mp_policy=precision, offload_policy=offload)
    with torch.no_grad():
        assert_equal(model(x), single.bfloat16()(x.bfloat16()))


def test_fsdp_with_mixed_precision_and_cpu_offload(pools):
    pools[2].run(fsdp_policies)


def tensor_parallel_matches_one_process(recipe, width):
    dense = mlp(width).to(device_type())
    single = quantized(copy.deepcopy(dense), recipe)
    other_ranks_differ = single if dist.get_rank() == 0 else quantized(copy.deepcopy(dense).apply(doubled), recipe)
    for model in (
        tensor_parallel(copy.deepcopy(other_ranks_differ), line()),
        tensor_parallel(copy.deepcopy(single), line(), src_data_rank=None),
        quantized(tensor_parallel(copy.deepcopy(dense), line()), recipe),
    ):
        for index in (0, 2):
            assert_shards_of(model[index].weight, single[index].weight)
        if width % dist.get_world_size() == 0:  # torch's styles pass only even activations from layer to layer
            assert_same_function(model, single)
    float8.dequantize_(model)
    assert type(model[2].weight.to_local()) is torch.Tensor and model[2].weight.requires_grad
    assert_equal(model[2].weight.full_tensor(), single[2].weight.dequantize())


def doubled(module):
    for parameter in module.parameters(recurse=False):
        parameter.data *= 2


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("width", WIDTHS)
def test_tensor_parallel_quantized_before_or_after(pools, granularity, width):
    pools[2].run(tensor_parallel_matches_one_process, Recipe(granularity), width)


def test_tensor_parallel_with_static_activations(pools):
    pools[2].run(tensor_parallel_matches_one_process, Recipe(activations="static"), 300)


def test_tensor_parallel_with_an_empty_shard(pools):
    pools[4].run(tensor_parallel_matches_one_process, Recipe("block"), 9)


def tensor_parallel_modes():
    single, x = quantized(mlp(300).to(device_type()), Recipe("block")), torch.randn(5, 144, device=device_type())
    model = tensor_parallel(copy.deepcopy(single), line())
    assert_same_function(torch.compile(model, backend="aot_eager", fullgraph=True), single)
    with torch.no_grad():
        torch.testing.assert_close(model(x), single(x), rtol=1e-4, atol=1e-4)


def test_tensor_parallel_compiled(pools):
    pools[2].run(tensor_parallel_modes)


def two_dimensions(granularity):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    single = quantized(mlp(300), Recipe(granularity))
    model = fully_shard(tensor_parallel(copy.deepcopy(single), mesh["tensor"]), mesh=mesh["data"])
    assert type(model[0].weight.to_local()) is Float8Tensor
    hybrid = fully_shard(copy.deepcopy(single), mesh=mesh)
    for each in (model, model, hybrid):
        assert_same_function(each, single)
    assert_equal(model[0].weight.full_tensor().clone(), single[0].weight)


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_fsdp_over_tensor_parallel_and_over_replicas(pools, granularity):
    pools[4].run(two_dimensions, granularity)


SHARDERS = {"fsdp": lambda model: fully_shard(model, mesh=line()), "tp": lambda model: tensor_parallel(model, line())}


def seeded_mlp(seed, recipe, device="cpu"):
    torch.manual_seed(seed)
    return quantized(mlp(301).to(device), recipe)


def save_sharded(recipe, sharder, folder):
    dcp.save(get_model_state_dict(SHARDERS[sharder](seeded_mlp(1, recipe, device_type()))), checkpoint_id=folder)


def load_sharded_from_meta(recipe, sharder, folder):
    model = SHARDERS[sharder](quantized(mlp(301, "meta"), recipe)).to_empty(device=device_type())
    dcp.load(state := get_model_state_dict(model), checkpoint_id=folder)
    set_model_state_dict(model, state)
    single = seeded_mlp(1, recipe, device_type())
    for index in (0, 2):
        assert_shards_of(model[index].weight, single[index].weight)
    if sharder == "fsdp":
        assert_same_function(model, single)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("recipe", [Recipe("tensor"), Recipe("row", "static"), Recipe("block")], ids=GRANULARITIES)
@pytest.mark.parametrize("sharder", SHARDERS)
def test_a_checkpoint_of_two_ranks_loads_on_one_or_four(pools, tmp_path, recipe, sharder):
    pools[2].run(save_sharded, recipe, sharder, tmp_path)
    saved, model, dense = seeded_mlp(1, recipe), seeded_mlp(2, recipe).apply(doubled), mlp(301)
    for each in (model, dense):
        dcp.load(each.state_dict(), checkpoint_id=tmp_path)
    for index in (0, 2):
        assert_same_storage(model[index].weight, saved[index].weight)
        assert_equal(model[index].weight.input_scale, saved[index].weight.input_scale)
        assert_equal(dense[index].weight.detach(), saved[index].weight.dequantize())
    assert sum(file.stat().st_size for file in tmp_path.glob("*.distcp")) < 1.5 * 301 * (144 + 132)
    pools[4].run(load_sharded_from_meta, recipe, "fsdp" if sharder == "tp" else "tp", tmp_path)
    pools[2].run(load_sharded_from_meta, recipe, sharder, tmp_path)


def full_state_dicts(granularity, folder):
    dense = mlp(301)
    single = quantized(copy.deepcopy(dense), Recipe(granularity))

    def blank():
        return SHARDERS["fsdp"](quantized(mlp(301, "meta"), Recipe(granularity))).to_empty(device="cpu")

    set_model_state_dict(model := blank(), single.state_dict(), options=StateDictOptions(full_state_dict=True))
    assert_same_function(model, single)
    full = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert_same_storage(torch.empty_like(single[0].weight).copy_(full["0.weight"]), single[0].weight)

    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model := blank(), single.state_dict() if dist.get_rank() == 0 else {}, options=options)
    assert relative_error(model[0].weight.full_tensor().dequantize(), single[0].weight.dequantize()) < 0.04

    dcp.save(dense.state_dict(), checkpoint_id=folder)
    dcp.load((model := blank()).state_dict(), checkpoint_id=folder)  # each rank then chooses its own scales
    x = torch.randn(5, 144)
    assert relative_error(model(x), dense(x)) < 0.06


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_full_and_dense_state_dicts_load_into_shards(pools, tmp_path, granularity):
    pools[2].run(full_state_dicts, granularity, tmp_path)


def plain_collectives():
    single = quantized(mlp(300).bfloat16(), Recipe("block"))
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(single))
    assert_same_storage(model.module[0].weight, single[0].weight)
    assert_same_storage(distribute_tensor(single[0].weight, line(), [Replicate()]).to_local(), single[0].weight)

    w = weight(20, 30)
    expected = w.dequantize()
    dist.broadcast(w.mul_(1 + dist.get_rank()), src=0)
    torch.testing.assert_close(w.dequantize(), expected)
    dist.all_reduce(w)
    torch.testing.assert_close(w.dequantize(), 2 * expected)
    with pytest.raises(RuntimeError, match="cannot receive into a Float8Tensor"):
        dist.recv(w, 1 - dist.get_rank())


def test_ddp_keeps_the_bytes_and_collectives_land(pools):
    pools[2].run(plain_collectives)


def split_by_hand():
    w, rank = weight(256, 128, granularity="block"), dist.get_rank()
    made = nn.Parameter(w.chunk(2)[rank], requires_grad=False)
    assigned = nn.Parameter(weight(128, 128), requires_grad=False)
    assigned.data = w.chunk(2)[rank]
    for piece in (made, assigned):
        assert type(piece) is float8.Float8Tensor
        assert torch.equal(piece.clone().dequantize(), w.dequantize().chunk(2)[rank])


def test_a_piece_of_a_weight_becomes_a_parameter(pools):
    pools[2].run(split_by_hand)


def replicas_stay_equal():
    model = nn.parallel.DistributedDataParallel(quantized(mlp(256), Recipe()).requires_grad_(True))
    before, optimizer = model.module[0].weight.dequantize().detach(), torch.optim.SGD(model.parameters(), lr=1e-3)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        model(torch.randn(4, 144)).square().mean().backward()
        optimizer.step()
    own = model.module[0].weight.dequantize().detach()
    dist.all_gather(replicas := [torch.empty_like(own) for _ in range(2)], own)
    assert torch.equal(*replicas) and not torch.equal(own, before)


def test_replicas_stay_equal_though_their_random_states_differ(pools):
    pools[2].run(replicas_stay_equal)


def save_in_the_background(folder):
    state = get_model_state_dict(SHARDERS["fsdp"](seeded_mlp(1, Recipe("block"))))
    if torch.__version__ >= "2.16":
        dcp.async_save(state, checkpoint_id=folder).result()
        load_sharded_from_meta(Recipe("block"), "fsdp", folder)
    else:
        with pytest.raises(RuntimeError, match=r"out of meta tensor|no dense memory"):
            dcp.async_save(state, checkpoint_id=folder).result()


def test_async_save_keeps_the_bytes_where_torch_can_stage_a_subclass(pools, tmp_path):
    pools[2].run(save_in_the_background, tmp_path)


def refusals():
    recipe = Recipe((1, 128))
    with pytest.raises(ValueError, match=r"cannot be sharded in pieces of 151 along dimension 1: .* down to 1 x 1"):
        tensor_parallel(quantized(mlp(302), recipe), line())
    model = tensor_parallel(mlp(302), line())
    with pytest.raises(ValueError, match="cannot be sharded in pieces of 151"):
        float8.quantize_(model, recipe)
    if dist.get_rank() == 1:
        model[2].weight.detach().to_local()[0, 0] = math.nan
    with pytest.raises(ValueError, match=r"NaN or inf in 2\.weight"):
        float8.quantize_(model)
    assert type(model[0].weight.to_local()) is torch.Tensor

    for change in (float8.quantize_, float8.dequantize_):
        with pytest.raises(ValueError, match="before fully_shard"):
            change(fully_shard(mlp(256), mesh=line()))
    float8.quantize_(convolution := nn.Conv2d(8, 8, 3), convolutions=True)
    with pytest.raises(ValueError, match=r"convolution weights .* cannot be sharded"):
        fully_shard(convolution, mesh=line())

    w = weight(300, 256, granularity="block")  # outside torch's sharding code, these keep their usual meanings
    assert type(w.new_zeros(150, 256)) is torch.Tensor and w.chunk(2)[0].recipe == w.recipe


def test_what_cannot_be_sharded_raises_on_every_rank(pools):
    pools[2].run(refusals)


@pytest.mark.parametrize("pool", [1, pytest.param("nccl", marks=pytest.mark.gpu)])
def test_one_rank(pools, tmp_path, pool):
    for granularity in GRANULARITIES:
        pools[pool].run(fsdp_matches_one_process, Recipe(granularity, "none"), 256)
        pools[pool].run(tensor_parallel_matches_one_process, Recipe(granularity, "none"), 256)
    pools[pool].run(fsdp_policies)
    pools[pool].run(collectives_carry_the_bytes)
    pools[pool].run(save_sharded, Recipe("block"), "fsdp", tmp_path)
    pools[pool].run(load_sharded_from_meta, Recipe("block"), "fsdp", tmp_path)


def collectives_carry_the_bytes():
    """On one rank, FSDP and DTensor skip some of them."""
    w = weight(256, 256, granularity="block", activations="static", device=device_type())
    dist.scatter(received := torch.empty_like(w), [w])
    assert_same_storage(received, w)
    assert_same_storage(torch.ops._c10d_functional.all_gather_into_tensor(w, 1, dist.group.WORLD.group_name), w)
