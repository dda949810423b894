"""set_loras and apply_lora_, wherever the weights rest."""

import contextlib
import copy
import gc
import itertools
import sys
from pathlib import Path
from unittest import mock

import accelerate
import pytest
import torch
from denoisers import (
    DENOISERS,
    OFFLOADS,
    WEIGHTS_ONLY,
    fp8_flux,
    offload_dense_to_disk,
    random_lora,
    run_flux,
    streams_on_the_cpu,
)
from diffusers.hooks import group_offloading
from support import assert_equal, assert_same_storage
from torch import nn
from torch._dynamo.testing import CompileCounter

import float8
from float8 import Float8Tensor
from float8.kernels.casts import prepare_merge
from float8.kernels.casts.cuda.merge_lora import PreparedMerge
from float8.lora import on_load
from float8.model.selection import owners_by_parameter
from float8.offload.weight_store import WeightStore

LAYER = "transformer_blocks.1.attn.to_v"


@pytest.fixture(scope="module")
def loras():
    """One for every Linear, and one with the kinds that are not merged on each load."""
    torch.manual_seed(1)
    others = {
        f"{LAYER}.diff_b": torch.randn(64) / 10,
        "transformer_blocks.0.attn.norm_q.diff": torch.randn(16) / 10,
        "transformer_blocks.0.attn.to_q.lokr_w1": torch.randn(4, 4) / 10,
        "transformer_blocks.0.attn.to_q.lokr_w2": torch.randn(16, 16) / 10,
    }
    return random_lora(fp8_flux()), others


@pytest.fixture(params=OFFLOADS)
def offload(request, device, tmp_path):
    with streams_on_the_cpu() if device == "cpu" else contextlib.nullcontext():
        yield lambda model: OFFLOADS[request.param](model, device, tmp_path)


def merged(loras, device="cpu"):
    """Merged on the CPU, so that a GPU has to find the same bytes."""
    float8.apply_lora_(model := fp8_flux(), loras)
    return model.to(device)


def assert_same_output(actual, expected):
    """Dense weights that are mapped from disk are aligned otherwise, and so are summed in another order."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-6)


def assert_same_parameters(actual, expected):
    for (_, w), (_, other) in zip(actual.named_parameters(), expected.named_parameters(), strict=True):
        assert_same_storage(w, other) if isinstance(other, Float8Tensor) else assert_equal(w, other)


@pytest.mark.parametrize("first", ["offload", "set_loras"])
def test_each_set_runs_as_if_it_were_merged_into_the_base(device, offload, loras, first):
    model, (style, others) = fp8_flux(), loras
    if first == "set_loras":
        float8.set_loras(model, [(style, 2.0), (others, 2.0)])
    offload(model)
    outputs = []
    for each in ([(style, 1.0), (others, 0.5)], [(style, -0.5)], [(others, 1.0)], []):
        float8.set_loras(model, each)
        outputs.append(run_flux(merged(each, device), device))
        for _ in range(2):  # with a stream, only the second pass prefetches
            assert_same_output(run_flux(model, device), outputs[-1])
    assert len({output.sum().item() for output in outputs}) == 4


def test_apply_lora_reaches_offloaded_weights(device, offload, loras):
    offload(model := fp8_flux())
    run_flux(model, device)
    with torch.inference_mode():  # which must not leave tensors that only it can use
        float8.apply_lora_(model, both := [(each, 1.0) for each in loras])
    expected = run_flux(merged(both, device), device)
    for _ in range(2):
        assert_same_output(run_flux(model, device), expected)


def test_resident_weights_have_the_bytes_of_apply_lora_and_then_those_of_the_base(device, loras):
    model, both = fp8_flux().to(device), [(each, 0.7) for each in loras]
    assert float8.set_loras(model, both) == float8.apply_lora_(fp8_flux(), both)
    assert_same_parameters(model, merged(both))
    with pytest.raises(ValueError, match="match no weight"):
        float8.set_loras(model, {"absent.diff": torch.ones(1)})
    assert_same_parameters(model, merged(both))
    float8.set_loras(duplicate := copy.deepcopy(model).to("cpu", torch.bfloat16), [(loras[0], 0.0)])
    assert_same_parameters(duplicate, fp8_flux().bfloat16())
    assert float8.set_loras(model, []) == []
    assert_same_parameters(model, fp8_flux())


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("offload", ["resident", "streamed blocks"], indirect=True)
def test_no_recompile(device, offload, loras, dynamic, fresh_compiler):
    model, counter = fp8_flux(), CompileCounter()
    offload(model)
    run_flux(model, device)  # diffusers changes its hooks after the first pass
    for block in model.single_transformer_blocks:
        block.compile(backend=counter, dynamic=dynamic)
    counts = []
    for each in ([(loras[0], 1.0)], [(random_lora(model, rank=8), 0.5)], []):
        float8.set_loras(model, each)
        torch.testing.assert_close(run_flux(model, device), run_flux(merged(each, device), device))
        counts.append(counter.frame_count)
    assert 0 < counts[0] == counts[-1]


def interrupting_at(count):
    """Returns a trace function that acts as Ctrl-C would, before this many lines of merging on load have run."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == count:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename == on_load.__file__ else None

    return trace


def test_an_interrupt_at_any_line_leaves_the_base_in_place():
    model, x = nn.Sequential(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))), torch.randn(2, 16)
    float8.quantize_(model)
    base, block, previous_trace = model(x), model[0], sys.gettrace()
    group_offloading.apply_group_offloading(blocks := nn.ModuleDict({"all": model}), "cpu", num_blocks_per_group=1)
    float8.set_loras(blocks, random_lora(blocks))
    expected, weights = block(x), list(block.parameters())
    for count in itertools.count():
        sys.settrace(interrupting_at(count))
        try:
            block(x)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous_trace)
        assert [*map(id, block.parameters())] == [*map(id, weights)]
        assert_equal(block(x), expected)
    assert count > 20
    float8.set_loras(blocks, [])
    assert_equal(block(x), base)


@pytest.mark.parametrize("has_written", [False, True])
def test_an_interrupted_call_keeps_the_base(loras, has_written):
    model, write = fp8_flux(), WeightStore.write

    def interrupted(*arguments, **options):
        if has_written:
            write(*arguments, **options)
        raise KeyboardInterrupt

    with mock.patch.object(WeightStore, "write", interrupted), pytest.raises(KeyboardInterrupt):
        float8.set_loras(model, loras[0])
    float8.set_loras(model, [])
    assert_same_parameters(model, fp8_flux())


def test_the_host_holds_only_the_base_of_offloaded_weights(loras):
    OFFLOADS["blocks"](model := fp8_flux(), "cpu", None)
    float8.set_loras(model, loras[0])
    run_flux(model)
    assert_same_storage(model.get_submodule(LAYER).weight, fp8_flux().get_submodule(LAYER).weight)


@pytest.mark.parametrize("kind", ["sequential", "streamed blocks"])
def test_a_denoiser_runs_from_its_file(device, kind, tmp_path, loras):
    float8.save(fp8_flux(), tmp_path)
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    model = float8.from_pretrained(tmp_path, mmap=True)
    with streams_on_the_cpu() if device == "cpu" else contextlib.nullcontext():
        options = {"low_cpu_mem_usage": True} if kind == "streamed blocks" else {}
        OFFLOADS[kind](model, device, None, **options)
        for each in ([(loras[0], 1.0)], []):
            float8.set_loras(model, each)
            for _ in range(2):
                assert_same_output(run_flux(model, device), run_flux(merged(each, device), device))
            if sys.platform == "linux":
                weights = [w for w in resting_weights_of_blocks(model) if isinstance(w, Float8Tensor)]
                assert len(weights) > 25 and all(is_mapped_from(tmp_path, w.qdata) for w in weights)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files


def resting_weights_of_blocks(model):
    """diffusers 0.43 keeps the few layers outside the blocks in memory."""
    store = WeightStore(model)
    return [store.read(owners[0]) for owners in owners_by_parameter(model) if "blocks" in owners[0].name]


def is_mapped_from(folder, tensor):
    mappings = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]
    ranges = [range(*(int(address, 16) for address in mapping.split("-"))) for mapping in mappings]
    return any(tensor.data_ptr() in each for each in ranges)


def dense_flux(loras=()):
    torch.manual_seed(0)
    model = DENOISERS["flux"]().eval()
    if loras:
        float8.apply_lora_(model, loras)
    return model


def test_diffusers_own_files_on_disk_keep_the_base(tmp_path, loras):
    offload_dense_to_disk(model := dense_flux(), "cpu", tmp_path)
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for _ in range(2):
        float8.apply_lora_(model, loras[0])
    assert len(list(tmp_path.iterdir())) == 2 * len(files)
    del model
    gc.collect()
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files


def test_diffusers_own_way_to_disk_refuses_fp8_weights(tmp_path):
    with pytest.raises((ValueError, RuntimeError), match=r"subclass|mmap=True"):
        offload_dense_to_disk(fp8_flux(), "cpu", tmp_path)


@pytest.mark.parametrize("kind", ["sequential", "leaves", "blocks"])
def test_loras_outlast_the_hooks(kind, loras):
    """diffusers removes and adds them again whenever it loads an adapter of its own."""
    OFFLOADS[kind](model := fp8_flux(), "cpu", None)
    float8.set_loras(model, loras[0])
    if kind == "sequential":
        accelerate.hooks.remove_hook_from_module(model, recurse=True)
        assert_equal(run_flux(model), run_flux(merged(loras[0])))
        OFFLOADS[kind](model, "cpu", None)
    group_offloading._maybe_remove_and_reapply_group_offloading(model)
    assert_equal(run_flux(model), run_flux(merged(loras[0])))
    if kind == "blocks":
        OFFLOADS["leaves"](model, "cpu", None)
        with pytest.raises(RuntimeError, match="call set_loras again"):
            run_flux(model)


def test_merges_on_disk_outlast_the_hooks(tmp_path, loras):
    offload_dense_to_disk(model := dense_flux(), "cpu", tmp_path)
    float8.set_loras(model, both := [(each, 1.0) for each in loras])
    group_offloading._maybe_remove_and_reapply_group_offloading(model)
    assert_same_output(run_flux(model), run_flux(dense_flux(both)))
    group_offloading._maybe_remove_and_reapply_group_offloading(model)
    float8.set_loras(model, [])
    assert_same_output(run_flux(model), run_flux(dense_flux()))


@pytest.mark.parametrize(
    ("action", "cause"), [("fuse_qkv_projections", "would lose those"), ("save_pretrained", "has LoRAs set")]
)
def test_diffusers_does_not_read_parameters_that_are_not_what_runs(action, cause, tmp_path, loras):
    OFFLOADS["blocks"](model := fp8_flux(), "cpu", None)
    float8.set_loras(model, loras[0])
    expected = run_flux(model)
    with pytest.raises(ValueError, match=cause):
        model.save_pretrained(tmp_path) if action == "save_pretrained" else model.fuse_qkv_projections()
    assert_equal(run_flux(model), expected)
    assert not list(tmp_path.glob("*.safetensors"))


def test_an_offloaded_weight_that_changes_its_shape(loras):
    OFFLOADS["leaves"](model := fp8_flux(), "cpu", None)
    float8.set_loras(model, loras[0])
    model.x_embedder.weight = nn.Parameter(float8.quantize(torch.randn(64, 32)), requires_grad=False)
    with pytest.raises(RuntimeError, match="call set_loras again"):
        model.x_embedder(torch.ones(1, 32))


def test_a_weight_that_its_parent_multiplies():
    model, x = nn.Sequential(nn.TransformerEncoderLayer(64, 2, 64)).eval(), torch.randn(3, 1, 64)
    float8.quantize_(model, WEIGHTS_ONLY)
    float8.apply_lora_(expected := copy.deepcopy(model), lora := random_lora(model))
    group_offloading.apply_group_offloading(model, "cpu", num_blocks_per_group=1)
    assert "0.self_attn.out_proj.weight" in float8.set_loras(model, lora)
    assert_equal(model(x), expected(x))


def test_what_replaces_weights_waits_for_the_loras_to_come_off(loras, tmp_path):
    float8.save(model := fp8_flux(), tmp_path)
    float8.set_loras(model, loras[0])
    for replace in (
        float8.quantize_,
        float8.dequantize_,
        lambda m: float8.load_(m, tmp_path),
        lambda m: float8.save(m, tmp_path),
        lambda m: m.save_pretrained(tmp_path),
        lambda m: float8.apply_lora_(m, loras[1]),
    ):
        with pytest.raises(ValueError, match=r"set_loras\(model, \[\]\)"):
            replace(model)


@pytest.mark.parametrize("first", ["fuse", "set_loras"])
def test_fused_projections(loras, first):
    model, base = fp8_flux(), run_flux(fp8_flux())
    if first == "set_loras":
        float8.set_loras(model, [(each, -1.0) for each in loras])
    model.fuse_qkv_projections()
    only_values = {key: value * 4 for lora in loras for key, value in lora.items() if "to_v" in key or "add_v" in key}
    float8.set_loras(model, only_values)
    expected = run_flux(merged(only_values))
    assert (run_flux(model) - expected).norm() < 0.1 * (base - expected).norm()
    float8.set_loras(model, [])
    torch.testing.assert_close(run_flux(model), base)


@pytest.mark.gpu
def test_the_gpu_holds_one_copy_at_the_same_addresses():
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False, device="cuda") for _ in range(8)))
    float8.quantize_(model)
    lora, addresses = random_lora(model), [w.qdata.data_ptr() for w in model.parameters()]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for each in ([(lora, 1.0)], [(lora, 0.5)], []):
        float8.set_loras(model, each)
        assert [w.qdata.data_ptr() for w in model.parameters()] == addresses
    assert torch.cuda.max_memory_allocated() - before < 3 * 2048**2


@pytest.mark.gpu
def test_a_merge_on_load_does_not_wait_for_the_gpu(loras):
    OFFLOADS["streamed blocks"](model := fp8_flux(), "cuda", None)
    float8.set_loras(model, loras[0])
    run_flux(model, "cuda")
    merges = model.transformer_blocks[0]._float8_merging_forward.merges
    bases = [owner.parameter.to("cuda") for owner in merges]
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [merge(base) for merge, base in zip(merges.values(), bases, strict=True)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = merged(loras[0])
    for owner, result in zip(merges, results, strict=True):
        assert_same_storage(result, expected.get_parameter(owner.name))
    assert len(results) == 14


class Chain(nn.Module):
    """Its weights take long enough to copy that a missing wait shows."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Linear(1, 4096)  # diffusers prefetches blocks only if there is something beside them
        self.layers = nn.ModuleList(nn.Linear(4096, 4096, device="cuda") for _ in range(4))

    def forward(self, x, depth=4):
        x = x + self.offset(x.new_ones(1, 1))
        for layer in self.layers[:depth]:
            x = layer(x)
        return x


def streamed_and_resident(kind="leaf_level", record_stream=False):
    model = Chain().to("cuda", torch.bfloat16).requires_grad_(False)
    float8.quantize_(model.layers, filter_fn=lambda *_: True)
    resident = copy.deepcopy(model)
    options = {"use_stream": True, "record_stream": record_stream, "num_blocks_per_group": 1}
    group_offloading.apply_group_offloading(model, "cuda", offload_type=kind, **options)
    return model, resident, torch.randn(256, 4096, device="cuda", dtype=torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("record_stream", [False, True])
@pytest.mark.parametrize("kind", ["leaf_level", "block_level"])
def test_prefetched_weights_are_merged_early_and_grow_their_scales_once(kind, record_stream):
    model, resident, x = streamed_and_resident(kind, record_stream)
    lora = random_lora(model)
    for strength in (0.3, -0.3):
        for each in (model, resident):
            float8.set_loras(each, [(lora, strength)])
        for depth in (4, 4, 2, 4, 2):  # a shorter pass leaves a prefetched layer unused
            assert_equal(model(x, depth), resident(x, depth))
    group_offloading._maybe_remove_and_reapply_group_offloading(model)
    for _ in range(2):
        model(x)
    with mock.patch.object(PreparedMerge, "__call__", autospec=True, side_effect=PreparedMerge.__call__) as merge:
        assert_equal(model(x), resident(x))
    assert [call.args[-1] is not None for call in merge.call_args_list] == [True] * 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    "write",
    [lambda w: w.data.mul_(3), lambda w: w.data.copy_(w.dequantize().flip(0)), lambda w: w[64:].copy_(w[:-64] * 3)],
)
def test_a_write_to_a_streamed_base_gets_scales_of_its_own(write):
    model, resident, x = streamed_and_resident()
    float8.set_loras(model, lora := random_lora(model))
    for _ in range(3):
        model(x)
    with torch.no_grad():
        write(model.layers[2].weight)
        resident.layers[2].weight.copy_(model.layers[2].weight)
    float8.apply_lora_(resident, lora)
    for _ in range(2):
        assert_equal(model(x), resident(x))


@pytest.mark.gpu
def test_a_prefetched_weight_gives_the_gradient_of_its_merge():
    model, resident, x = streamed_and_resident()
    lora, gradients = random_lora(model), []
    for each in (model, resident):
        float8.set_loras(each, lora)
        for _ in range(2):
            each(x)
        inputs = x.clone().requires_grad_()
        each(inputs).sum().backward()
        gradients.append(inputs.grad)
    assert_equal(*gradients)


@pytest.mark.gpu
def test_scales_that_were_grown_for_smaller_values_give_nan():
    w, ones = float8.quantize(torch.randn(64, 128, device="cuda")), torch.ones(128, 1, device="cuda")
    merge = prepare_merge(w.qdata, w.scale, w._block, [(ones[:64], ones.T, 0.01)], torch.tensor(0, device="cuda"), 0)
    qdata, grown_scale = merge(w.qdata, w.scale)
    assert_equal(merge(w.qdata, w.scale, grown_scale)[0].float(), qdata.float())
    assert merge(w.qdata, w.scale * 4, grown_scale)[0].float().isnan().any(1).all()
