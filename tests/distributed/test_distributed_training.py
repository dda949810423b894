"""`float8.AdamW` on several ranks: replicas, shards, and checkpoints of both weights and state."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from architectures import build
from support import assert_equal, assert_same_storage, kept_share, relative_error, weight
from test_distributed import Product, line, mlp, quantized, tensor_parallel
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import float8
from float8 import Float8Tensor, Recipe


def trainable(granularity, width=301, seed=0, gradients="fp8"):
    torch.manual_seed(seed)
    model = quantized(mlp(width), Recipe(granularity)).requires_grad_(True)
    float8.set_gradients(model, gradients)
    return model


def sharded(model, mesh=None, **options):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh or line(), **options)
    return model


def train(model, optimizer, steps, is_own_data=False):
    for step in steps:
        generator = torch.Generator().manual_seed(100 * step + dist.get_rank() * is_own_data)
        x = torch.randn(16, 144, generator=generator).to(next(model.parameters()).dtype)
        (model(x).float() - 1).square().mean().backward()
        nn.utils.clip_grad_norm_(next(model.parameters()), 0.1)
        optimizer.step()
        optimizer.zero_grad()


def whole(tensor):
    tensor = tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()
    return tensor.dequantize(torch.float32) if isinstance(tensor, Float8Tensor) else tensor.clone()


def everything(model, optimizer):
    return {
        name: {"value": whole(parameter)} | {key: whole(value) for key, value in optimizer.state[parameter].items()}
        for name, parameter in model.named_parameters()
    }


def replicas_stay_equal():
    model = nn.parallel.DistributedDataParallel(trainable("row", seed=dist.get_rank()), gradient_as_bucket_view=True)
    optimizer, before = float8.AdamW(model.parameters()), whole(model.module[0].weight)
    train(model, optimizer, range(3), is_own_data=True)
    dist.all_gather_object(replicas := [None, None], everything(model, optimizer))
    assert_equal(*replicas)
    assert not torch.equal(whole(model.module[0].weight), before)


def test_ddp(pools):
    pools[2].run(replicas_stay_equal)


def trained_weights(seed, dtype, device="cpu"):
    """Returns weights of each kind, whose scales are not those that quantizing their values would give."""
    torch.manual_seed(seed)

    def trained(*shape, **recipe):
        input_scale = torch.rand(()) + 1 if recipe.get("activations") == "static" else None
        fresh = float8.quantize(torch.randn(shape), Recipe(recipe.get("granularity", "row")))
        halved = (fresh.qdata.float() / 2).to(fresh.qdata.dtype)
        return Float8Tensor(halved, fresh.scale * 1.37, Recipe(**recipe), dtype, input_scale).to(device)

    return [
        trained(8, 16),
        trained(8, 16, granularity="tensor", activations="static"),
        trained(3, 20, 24, granularity=(8, 16)),
        trained(8, 16).T,
        trained(8, 36).view(8, 4, 3, 3),
        trained(8, 36).view(8, 4, 3, 3).to(memory_format=torch.channels_last),
    ]


def replica(*weights):
    return nn.ParameterList([*weights, torch.randn(5, dtype=weights[0].dtype, device=weights[0].device)])


def assert_holds(weights, expected):
    for w, wanted in zip(weights, expected, strict=True):
        assert_same_storage(w.detach(), wanted)
        assert w.input_scale == wanted.input_scale


def replicas_start_from_the_first_rank(dtype, device):
    expected = trained_weights(0, dtype, device)
    model = replica(*trained_weights(dist.get_rank(), dtype, device))
    nn.parallel.DistributedDataParallel(model)
    assert_holds(list(model)[:-1], expected)
    dist.all_gather_object(dense := [None] * dist.get_world_size(), model[-1].detach().cpu())
    assert_equal(dense[-1], dense[0])

    for alone, wanted in zip(trained_weights(dist.get_rank(), dtype, device), expected, strict=True):
        nn.parallel.DistributedDataParallel(model := nn.ParameterList([alone]))
        assert_holds(model, [wanted])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("pool", "where"),
    [(2, "cpu"), pytest.param(2, "cuda", marks=pytest.mark.gpu), pytest.param("nccl", "cuda", marks=pytest.mark.gpu)],
)
def test_ddp_gives_every_replica_the_bytes_and_scales_of_the_first(pools, pool, where, dtype):
    pools[pool].run(replicas_start_from_the_first_rank, dtype, where)


def buffers_follow_the_first_rank():
    model = nn.Linear(4, 4)
    for index, w in enumerate(trained_weights(0, torch.float32)):
        model.register_buffer(f"buffer{index}", w)
    model = nn.parallel.DistributedDataParallel(model)
    for buffer, w in zip(model.buffers(), trained_weights(1 + dist.get_rank(), torch.float32), strict=True):
        buffer.copy_(w)
    with torch.inference_mode():
        model(torch.ones(4))
    assert_holds(model.buffers(), trained_weights(1, torch.float32))


def test_ddp_broadcasts_fp8_buffers_in_inference_mode(pools):
    pools[2].run(buffers_follow_the_first_rank)


def replicas_have_other_blocks():
    w = weight(192, 192, granularity=[(96, 96), "block"][dist.get_rank()])
    for model in (replica(w.clone()), nn.ParameterList([w.clone()])):
        with pytest.raises(RuntimeError, match="same recipe on every rank"):
            nn.parallel.DistributedDataParallel(model)
        assert_holds([model[0]], [w])


def test_ddp_raises_on_every_rank_if_recipes_differ(pools):
    pools[2].run(replicas_have_other_blocks)


def replicas_are_slices_through_blocks():
    for index in (slice(2, 6), (slice(None), slice(4))):
        for make in (replica, lambda w: nn.ParameterList([w])):
            w = weight(8, 16, granularity="tensor")
            before = w.clone()
            nn.parallel.DistributedDataParallel(make(w[index]))
            assert_same_storage(w, before)

    # Only the receiver raises, so this leaves out what DDP does after its broadcast.
    w = trained_weights(dist.get_rank(), torch.float32)[0]
    with pytest.raises(RuntimeError, match="clone") if dist.get_rank() else contextlib.nullcontext():
        dist._broadcast_coalesced(dist.group.WORLD, [w[:, :4], torch.ones(3)], 2**20)
    assert_holds([w], trained_weights(dist.get_rank(), torch.float32)[:1])


def test_ddp_refuses_a_slice_that_would_need_other_scales(pools):
    pools[2].run(replicas_are_slices_through_blocks)


def dense_tensors_receive_flattened_weights():
    first, second = weight(8, 16), weight(4, 16)
    for flat in (first.view(-1), torch.cat([first.view(-1), second.flatten()])):
        received = torch.zeros(flat.shape, dtype=flat.dtype)
        dist.broadcast(flat if dist.get_rank() == 0 else received, 0)
        assert dist.get_rank() == 0 or torch.equal(received, flat)


def test_a_program_that_flattens_weights_itself_broadcasts_dense_values(pools):
    pools[2].run(dense_tensors_receive_flattened_weights)


def replicas_share_the_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    for granularity, dtype in (("row", torch.bfloat16), ("block", torch.float32)):
        model = nn.parallel.DistributedDataParallel(trainable(granularity).to(dtype))
        before = whole(model.module[0].weight)
        train(model, ZeroRedundancyOptimizer(model.parameters(), float8.AdamW, lr=0.01), range(2), is_own_data=True)
        dist.all_gather_object(replicas := [None, None], list(map(whole, model.parameters())))
        assert_equal(*replicas)
        assert not torch.equal(whole(model.module[0].weight), before)


def test_replicas_stay_equal_when_one_steps_a_weight_and_broadcasts_it(pools):
    pools[2].run(replicas_share_the_optimizer)


def grid(*names):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def fsdp_over_tensor_parallel(model):
    mesh = grid("data", "tensor")
    return sharded(tensor_parallel(model, mesh["tensor"]), mesh["data"])


SHARDERS = {
    "fsdp": sharded,
    "bf16": lambda model: sharded(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
    "tp": lambda model: tensor_parallel(model, line()),
    "hybrid": lambda model: sharded(model, grid("replicas", "shards")),
    "fsdp over tp": fsdp_over_tensor_parallel,
}


def shards_train_as_dense_weights_do(sharder, granularity, width):
    model = trainable(granularity, width, gradients=None if "tp" in sharder else "fp8")
    float8.dequantize_(dense := copy.deepcopy(model))
    before, model = [whole(each) for each in dense.parameters()], SHARDERS[sharder](model)
    train(dense, torch.optim.AdamW(dense.parameters(), lr=0.01), range(3))
    train(model, optimizer := float8.AdamW(model.parameters(), lr=0.01), range(3))
    for ours, theirs, start in zip(model.parameters(), dense.parameters(), before, strict=True):
        assert kept_share(whole(ours) - start, whole(theirs) - start) == pytest.approx(1, abs=0.1)
    w = model[0].weight
    assert type(w.to_local()) is Float8Tensor
    held = sum(each.to_local().nbytes for each in optimizer.state[w].values() if each.ndim)
    assert held == 3 * w.to_local().numel() < 3 * w.numel()


@pytest.mark.parametrize(
    ("ranks", "sharder", "granularity", "width"),
    [
        (2, "fsdp", "block", 301),
        (2, "bf16", "block", 256),
        (2, "tp", "row", 300),
        (4, "fsdp", "tensor", 9),  # one shard is empty
        (4, "hybrid", "row", 256),
        (4, "fsdp over tp", "row", 256),
    ],
)
def test_shards_train_as_dense_weights_do(pools, ranks, sharder, granularity, width):
    pools[ranks].run(shards_train_as_dense_weights_do, sharder, granularity, width)


def transposed_experts_train():
    w = weight(3, 40, 30, granularity="tensor").mT
    model = fully_shard(Product(w.clone()).requires_grad_(True), mesh=line())
    model(x := torch.randn(3, 5, 40)).sum().backward()
    float8.AdamW(model.parameters(), lr=0.1, weight_decay=0).step()
    expected = -0.1 * x.sum(1, keepdim=True).sign().expand(w.shape)
    assert kept_share(whole(model.weight) - whole(w), expected) == pytest.approx(1, abs=0.02)


def test_transposed_experts(pools):
    pools[2].run(transposed_experts_train)


def one_bad_shard_stops_all():
    model = sharded(trainable("row"))
    train(model, optimizer := float8.AdamW(model.parameters()), range(1))
    before = everything(model, optimizer)
    model(torch.randn(4, 144)).sum().backward()
    if dist.get_rank() == 1:
        model[2].weight.grad.to_local()[0, 0] = torch.nan
    optimizer.step()
    assert_equal(everything(model, optimizer), before)


def test_nan_on_one_rank_skips_the_step_on_all(pools):
    pools[2].run(one_bad_shard_stops_all)


def train_and_save(granularity, folder):
    model = sharded(trainable(granularity))
    train(model, optimizer := float8.AdamW(model.parameters()), range(2))
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder / "checkpoint")
    full = copy.deepcopy(get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True)))
    saved = everything(model, optimizer)
    train(model, optimizer, range(2, 4))
    results = saved, everything(model, optimizer), full
    if dist.get_rank() == 0:
        torch.save(results, folder / "expected.pt")


def resume(granularity, folder, from_full=False):
    saved, unbroken, (weights, state) = torch.load(folder / "expected.pt")
    model = sharded(trainable(granularity, seed=1))
    optimizer = float8.AdamW(model.parameters(), lr=1.0)
    if not from_full:
        weights, state = get_state_dict(model, optimizer)
        dcp.load({"m": weights, "o": state}, checkpoint_id=folder / "checkpoint")
    options = StateDictOptions(full_state_dict=from_full)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options)

    # A block that two shards had cut takes the larger of their scales, which may round a subnormal value.
    is_exact = granularity == "row" or dist.get_world_size() == 2
    for name, loaded in everything(model, optimizer).items():
        expected = dict(saved[name])
        slack = 0 if is_exact else expected["value"].abs().max().item() * 2**-17
        torch.testing.assert_close(loaded.pop("value"), expected.pop("value"), rtol=0, atol=slack)
        assert_equal(loaded, expected)
    train(model, optimizer, range(2, 4))
    result = everything(model, optimizer)
    if dist.get_world_size() == 2:
        assert_equal(result, unbroken)
    for name in result:
        assert relative_error(result[name]["value"], unbroken[name]["value"]) < 0.015


@pytest.mark.parametrize(("granularity", "other_ranks"), [("row", 4), ("block", 1), ("tensor", 1)])
def test_a_checkpoint_of_two_ranks_resumes_on_two_or_on_another_number(pools, tmp_path, granularity, other_ranks):
    pools[2].run(train_and_save, granularity, tmp_path)
    pools[2].run(resume, granularity, tmp_path, granularity == "row")
    pools[other_ranks].run(resume, granularity, tmp_path)


def save_pretrained_refuses_shards(folder):
    float8.quantize_(model := build("llama"))
    fully_shard(model, mesh=line())
    with pytest.raises(ValueError, match=r"is sharded.*get_model_state_dict"):
        model.save_pretrained(folder)


def test_save_pretrained_says_how_to_save_a_sharded_model(pools, tmp_path):
    pools[2].run(save_pretrained_refuses_shards, tmp_path)
    assert not list(tmp_path.iterdir())
