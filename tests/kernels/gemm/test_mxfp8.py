"""torch's block-scaled product needs a Blackwell, so a stand-in reads the scales as NVIDIA lays them out."""

import pytest
import torch
from planning import matmul_of, operands_of
from products import assert_is_product
from support import E4M3, weight
from torch.testing._internal.common_quantized import to_blocked

import float8
from float8.contract import registry, runner
from float8.kernels import proof
from float8.kernels.gemm import MATMUL, mxfp8
from float8.kernels.runtime.device import Device

BLACKWELL = Device(torch.device("cpu"), 120, 170)


@pytest.fixture
def native_calls(monkeypatch):
    def dense(codes, scale):
        places = to_blocked(torch.arange(1, codes.numel() // 32 + 1).view(len(codes), -1)).flatten()
        grid = torch.zeros(codes.numel() // 32 + 1).index_put_((places,), scale.float().flatten())[1:]
        return codes.float() * grid.view(len(codes), -1).repeat_interleave(32, 1)

    def scaled_mm(x, w, x_scale, scale, bias, out_dtype):
        calls.append(x)
        torch._scaled_mm(
            *(each.to("meta") for each in (x, w, x_scale, scale)), out_dtype=out_dtype
        )  # torch's own checks
        return (dense(x, x_scale) @ dense(w.T, scale).T + (0 if bias is None else bias.float())).to(out_dtype)

    calls = []
    monkeypatch.setattr(float8._compat._torch, "scaled_mm", scaled_mm)
    monkeypatch.setattr(mxfp8.activations, "objection_to_fp8", lambda p: None)
    monkeypatch.setattr(mxfp8.fallback, "_WIDENING_CAPABILITIES", {})  # a CPU's mm has no out_dtype
    monkeypatch.setattr(proof, "verdicts", {})
    return calls


def call(rows=200):
    w, x = weight(144, 416, granularity=(1, 32), dtype=torch.bfloat16), torch.randn(rows, 416).bfloat16()
    return w, operands_of(x, w), matmul_of(operands_of(x, w), BLACKWELL)


def test_it_passes_the_contract(native_calls):
    subject = next(each for each in registry.subjects() if each.kernel is mxfp8.KERNEL)
    verdict, text = runner.check_kernel(subject, BLACKWELL)
    assert verdict == "pass" and native_calls, text


def test_other_scales_are_never_cut_to_powers_of_two(native_calls):
    w, operands, p = call()
    assert_is_product(mxfp8.KERNEL.plan(p)(operands)[0], operands.x, w, kernel="dequantize_matmul")
    assert not native_calls


def test_the_proof_reaches_the_native_product_and_catches_a_wrong_layout(native_calls, monkeypatch):
    *_, p = call()
    assert proof.failure(MATMUL, mxfp8.KERNEL, p) is None and native_calls
    proof.verdicts.clear()
    monkeypatch.setattr(mxfp8, "swizzled", lambda grid, swizzled=mxfp8.swizzled: swizzled(grid).flip(1))
    assert "results are wrong" in proof.failure(MATMUL, mxfp8.KERNEL, p)


def test_activations_get_the_smallest_scales_that_do_not_saturate():
    x = (torch.randn(64, 256) * 2.0 ** torch.randint(-40, 40, (64, 1))).bfloat16()
    codes, scale = mxfp8.quantize(x)
    amax = x.float().unflatten(1, (-1, 32)).abs().amax(2)
    assert mxfp8.are_powers_of_two(scale) and ((amax / scale > 224) & (amax / scale <= 448)).all()
    assert torch.equal(codes.float(), (x.float() / scale.repeat_interleave(32, 1)).to(E4M3).float())


@pytest.mark.parametrize(("value", "exponent"), [(0, 1), (torch.nan, 255), (-torch.inf, 255)])
def test_groups_of_zeros_and_of_non_finite_values(value, exponent):
    assert mxfp8.exponents(mxfp8.quantize(torch.full((1, 32), float(value)))[1]).item() == exponent
