import hashlib
import math

import pytest
import torch
from expecttest import assert_expected_inline
from support import DENSE_DTYPES, FP8_DTYPES, GRANULARITIES, assert_same_storage, codes, exact, kept_share, weight

import float8
from float8 import Recipe, reference
from float8.reference import stochastic


def adapter(w, rank, strength=1.0, dtype=torch.bfloat16):
    return torch.randn(w.shape[-2], rank).to(dtype), torch.randn(rank, w.shape[-1]).to(dtype), strength


def update_of(adapters):
    return sum(strength * up.double() @ down.double() for up, down, strength in adapters)


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("size", [1e-2, 1e-3])
def test_small_updates_are_kept(device, granularity, size):
    w = float8.quantize(torch.randn(2048, 2048, device=device), Recipe(granularity))
    adapters = [adapter(w, 16, size / 4)]
    change = exact(float8.merge_lora(w, adapters, seed=0)) - exact(w)
    assert kept_share(change.cpu(), update_of(adapters)) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("strength", [1e-3, 100])
def test_the_sum_is_rounded_once_and_nothing_clips(device, granularity, strength):
    w = weight(3, 131, 270, granularity=granularity, activations="static", device=device)
    original, adapters = w.clone(), [adapter(w, 5, strength), adapter(w, 33, -strength, torch.float32)]
    adapters.append((torch.randn(3, 131, 2), torch.randn(2, 270), strength))
    merged = float8.merge_lora(w, adapters)
    expected = exact(w).cpu() + update_of(adapters)
    one_ulp = expected.abs() / 8 + merged.scale.max().item() * 2**-9
    assert ((exact(merged).cpu() - expected).abs() <= one_ulp).all()
    assert (merged.scale >= w.scale).all() and torch.equal(merged.input_scale, w.input_scale)
    assert_same_storage(w, original)


@pytest.mark.parametrize("dtype", DENSE_DTYPES)
@pytest.mark.parametrize("fp8", FP8_DTYPES)
@pytest.mark.parametrize(
    ("shape", "granularity"), [((200, 392), "row"), ((200, 392), "block"), ((67, 131), "tensor"), ((67, 136), (3, 20))]
)
def test_every_device_gives_the_reference_bytes(device, dtype, fp8, shape, granularity):
    w = weight(*shape, granularity=granularity, fp8=fp8)
    w[5] = 0
    adapters = [adapter(w, 16, 0.01, dtype), adapter(w, 21, -0.003, dtype)]

    def rounding(values, fp8, first_index):
        return stochastic.stochastic_round(values, fp8, torch.tensor(9), first_index)

    expected = float8.Float8Tensor(*reference.merge_lora(w.qdata, w.scale, w._block, adapters, rounding), w.recipe)
    assert_same_storage(float8.merge_lora(w.to(device), adapters, seed=9), expected)


def test_the_bytes_are_pinned(device):
    def pattern(*shape):
        return (torch.arange(math.prod(shape)) * 37 % 101 - 50).view(shape) / 64

    merged = float8.merge_lora(
        float8.quantize(pattern(40, 72).to(device)), [(pattern(40, 3), pattern(3, 72), 0.1)], seed=1
    )
    assert_expected_inline(
        hashlib.sha256(codes(merged).numpy()).hexdigest(),
        """aa372376e59e3d7fc60bcb0be06e915b624422a8d5501baae2632f5debc201af""",
    )


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_no_update_gives_the_same_bytes_in_new_storage(device, granularity):
    w = weight(131, 270, granularity=granularity, device=device)
    up, down, _ = adapter(w, 4)
    for adapters in ([], [(up, down, 0.0)]):
        merged = float8.merge_lora(w, adapters)
        assert_same_storage(merged, w)
        assert merged.qdata.data_ptr() != w.qdata.data_ptr()
    assert torch.equal(exact(float8.merge_lora(w, [(up * 0, down, 1.0)])), exact(w))


def test_views(device):
    w = weight(131, 270, granularity="block", device=device)
    up, down, _ = adapter(w, 4)
    expected = float8.merge_lora(w, [(up, down, 0.1)], seed=1)
    assert_same_storage(float8.merge_lora(w.T, [(down.T, up.T, 0.1)], seed=1).T, expected)
    cut = [(up[70:], down[:, 9:], 0.1)]
    assert_same_storage(float8.merge_lora(w[70:, 9:], cut, seed=1), float8.merge_lora(w[70:, 9:].clone(), cut, seed=1))


def test_compiled(device, fresh_compiler):
    w = weight(48, 64, device=device)
    adapters = [adapter(w, 4, 0.1)]
    compiled = torch.compile(lambda w: float8.merge_lora(w, adapters, seed=1), backend="aot_eager", fullgraph=True)
    assert_same_storage(compiled(w), float8.merge_lora(w, adapters, seed=1))


def test_errors_name_the_cause(device):
    w = weight(8, 16, device=device)
    up, down, _ = good = adapter(w, 2)
    messages = []
    for bad in [(down, up, 1), (up, down[:1], 1), (up, down), (up, down, math.nan), (up * math.inf, down, 1)]:
        with pytest.raises((ValueError, TypeError)) as error:
            float8.merge_lora(w, [good, bad])
        messages.append(str(error.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
adapter 1 has up [2, 16] and down [8, 2], but a weight [8, 16] needs up [8, rank] and down [rank, 16]
adapter 1 has up [8, 2] and down [1, 16], but a weight [8, 16] needs up [8, rank] and down [rank, 16]
adapter 1 must be (up, down, strength), with floating-point tensors as up and down
adapter 1 has strength nan, which is not finite
the merged weight holds NaN or inf, which an fp8 weight cannot store""",
    )


@pytest.mark.gpu
def test_the_gpu_holds_nothing_dense():
    w = float8.quantize(torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16))
    adapters = [adapter(w, 16, 0.01)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    merged = float8.merge_lora(w, adapters)
    assert torch.cuda.max_memory_allocated() - before <= merged.numel() + 2 * 2**20
