"""What reads or replaces the parameters of a model that is offloaded."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from denoisers import OFFLOADS, fp8_flux, random_lora, run_flux, streams_on_the_cpu
from support import assert_equal, assert_same_storage

import float8
from float8.kernels.gemm import MATMUL


def test_a_file_with_one_scale_for_each_weight_runs_from_disk(tmp_path):
    model, file = fp8_flux(float8.Recipe("tensor", activations="none")), tmp_path / "flux.safetensors"
    float8.save(model, file, format="comfy", reader="float8")
    loaded = float8.from_pretrained(file, model_class=type(model), config=dict(model.config), mmap=True)
    OFFLOADS["sequential"](loaded, "cpu", None)
    torch.testing.assert_close(run_flux(loaded), run_flux(model))


@pytest.mark.parametrize("kind", ["sequential", "streamed leaves", "streamed disk"])
def test_weights_are_not_replaced_behind_the_hooks(kind, tmp_path):
    float8.save(model := fp8_flux(), tmp_path / "saved")
    with streams_on_the_cpu():
        OFFLOADS[kind](model, "cpu", tmp_path / "offload")
    with pytest.raises(ValueError, match="load_ before offloading"):
        float8.load_(model, tmp_path / "saved")
    if kind != "sequential":
        with pytest.raises(ValueError, match="dequantize_ before offloading"):
            float8.dequantize_(model)


@pytest.mark.parametrize("kind", ["streamed blocks", "streamed leaves"])
def test_compiled_blocks_are_streamed_without_a_garbage_collection(kind, fresh_compiler):
    """Dynamo collects only young objects, which misses those of a long compilation."""
    with streams_on_the_cpu(), torch._dynamo.config.patch(run_gc_after_compile=False):
        OFFLOADS[kind](model := fp8_flux(), "cpu", None)
        expected = run_flux(model)
        model.compile_repeated_blocks(backend="eager")
        gc.disable()
        try:
            assert_equal(run_flux(model), expected)
        finally:
            gc.enable()


def test_a_save_does_not_lose_loras_that_are_merged_on_load(tmp_path):
    OFFLOADS["blocks"](model := fp8_flux(), "cpu", None)
    float8.set_loras(model, random_lora(model))
    with pytest.raises(ValueError, match="has LoRAs set"):
        float8.save(model, tmp_path)


@pytest.mark.parametrize("merge", [float8.apply_lora_, float8.set_loras])
@pytest.mark.parametrize("is_fp8", [False, True])
def test_loras_reach_a_weight_that_a_failed_forward_left_loaded(merge, is_fp8):
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64)), torch.randn(4, 64)
    if is_fp8:
        float8.quantize_(model, float8.Recipe(activations="none"))
    expected = copy.deepcopy(model)
    OFFLOADS["sequential"](model, "cpu", None)
    with pytest.raises((RuntimeError, ValueError)):
        model(x[:, :5])
    assert not model[0].weight.is_meta
    lora = {"0.lora_A.weight": torch.randn(2, 64), "0.lora_B.weight": torch.randn(64, 2)}
    for each in (model, expected):
        merge(each, lora)
    for _ in range(2):
        assert_equal(model(x), expected(x))


@pytest.mark.parametrize("merge", [float8.apply_lora_, float8.set_loras])
@pytest.mark.parametrize("shapes", [{"0.diff": (64, 64)}, {"0.lora_A.weight": (2, 64), "0.lora_B.weight": (64, 2)}])
def test_a_merge_does_not_undo_an_offloaded_tie(merge, shapes):
    model, x = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))), torch.randn(4, 64)
    model[1].weight = model[0].weight
    OFFLOADS["sequential"](model, "cpu", None)
    expected = model(x)
    with pytest.raises(ValueError, match=r"0\.weight is tied to 1\.weight"):
        merge(model, {key: torch.randn(shape) for key, shape in shapes.items()})
    assert_equal(model(x), expected)
    assert merge(model, {"2.diff": torch.randn(64, 64)}) == ["2.weight"]


def test_a_weight_remembers_its_product_but_not_its_old_data(monkeypatch):
    w, x = torch.nn.Parameter(float8.quantize(torch.randn(64, 64)), requires_grad=False), torch.randn(4, 64)
    for _ in range(3):
        F.linear(x, w)
    old_data, other = weakref.ref(w._qdata), float8.quantize(torch.randn(64, 64))
    w.data = other
    assert old_data() is None
    expected = F.linear(x, other)
    with monkeypatch.context() as patch:
        patch.setattr(MATMUL, "plan", None)
        assert_equal(F.linear(x, w), expected)
    w.data = float8.quantize(torch.randn(32, 64))
    assert F.linear(x, w).shape == (4, 32)


@pytest.mark.gpu
@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.t(), lambda w: w[128:, :128], lambda w: w[3:]])
def test_a_hooks_move_is_like_any_other(view):
    w = view(float8.quantize(torch.randn(256, 384), float8.Recipe("block")).pin_memory())
    moved, expected = w.to(torch.device("cuda"), non_blocking=True), w.cuda()
    assert_same_storage(moved, expected)
    assert (moved.stride(), moved.device) == (expected.stride(), expected.device)
    assert w.is_pinned() and not moved.is_pinned()
