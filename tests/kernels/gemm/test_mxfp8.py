"""torch's block-scaled product needs a Blackwell, so a stand-in reads the scales as NVIDIA lays them out.

On any other GPU with fp8, the launches around that product are the real ones. On a CPU they have stand-ins too.
"""

from dataclasses import replace

import pytest
import torch
from planning import matmul_of, operands_of
from support import E4M3, weight
from torch.testing._internal.common_quantized import to_blocked
from torch.utils._python_dispatch import TorchDispatchMode

import float8
from float8 import reference
from float8.contract import registry, resources, runner
from float8.contract.memory import Memory
from float8.kernels import proof
from float8.kernels.gemm import MATMUL, mxfp8, scaled_mm_mxfp8
from float8.kernels.gemm.contract import products
from float8.kernels.gemm.cuda import mma_gemm
from float8.kernels.runtime.device import describe

SUBJECT = next(each for each in registry.subjects() if each.kernel is scaled_mm_mxfp8.KERNEL)
ON_ANY_DEVICE = SUBJECT._replace(kernel=replace(SUBJECT.kernel, refusal=lambda p: None), cases=products.MXFP8)
NEARLY_MXFP8 = next(case for case in products.MXFP8 if case.has_two_other_scales)
BLACKWELLS = [target for target in resources.TARGETS if target.capability >= 100]


def scaled_mm(x, w, x_scale, scale, bias, out_dtype):
    def dense(codes, scale):
        count = codes.numel() // 32
        places = to_blocked(torch.arange(1, count + 1, device=x.device).view(len(codes), -1)).flatten()
        grid = torch.zeros(count + 1, device=x.device).scatter_(0, places, scale.float().flatten())[1:]
        return codes.float() * grid.view(len(codes), -1).repeat_interleave(32, 1)

    torch._scaled_mm(*(each.to("meta") for each in (x, w, x_scale, scale)), out_dtype=out_dtype)  # torch's own checks
    return (dense(x, x_scale) @ dense(w.T, scale).T + (0 if bias is None else bias.float())).to(out_dtype)


def redo(operands, out, marks):
    x = reference.dequantize(*operands.x, torch.float32)
    out.copy_(reference.linear(x, *operands.weights[0], *operands.biases).where(marks.bool(), out))


@pytest.fixture
def machine(device, monkeypatch):
    described = describe(torch.zeros((), device=device).device)
    if device == "cpu":
        monkeypatch.setattr(mma_gemm, "plan", lambda p, tiling, only_marked: redo)
    elif described.capability < 89:
        pytest.skip("needs fp8 tensor cores")
    if described.capability < 100:
        monkeypatch.setattr(float8._compat._torch, "scaled_mm", scaled_mm)
    monkeypatch.setattr(proof, "verdicts", {})
    return described


def test_it_passes_the_contract(machine):
    verdict, text = runner.check_kernel(ON_ANY_DEVICE, machine)
    assert verdict == "pass", text


def test_it_never_asks_for_a_tensors_values(machine):
    class NoWaiting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags), op
            return op(*args, **kwargs or {})

    operands = NEARLY_MXFP8.call(Memory(machine.handle))
    multiply = ON_ANY_DEVICE.plan(NEARLY_MXFP8, operands, machine)
    with NoWaiting():
        multiply(operands)


@pytest.mark.parametrize("rows", [16, 144])
def test_the_proof_reaches_both_products(machine, monkeypatch, rows):
    def failure():
        proof.verdicts.clear()
        return proof.failure(MATMUL, scaled_mm_mxfp8.KERNEL, matmul_of(operands_of(x, w)))

    w = weight(rows, 416, granularity=(1, 32), dtype=torch.bfloat16, device=machine.handle)
    x = torch.randn(200, 416, device=machine.handle).bfloat16()
    assert failure() is None
    with monkeypatch.context() as patch:
        patch.setattr(mma_gemm, "plan", lambda p, tiling, only_marked: lambda *arguments: None)
        assert "results are wrong" in failure()
    monkeypatch.setattr(float8._compat._torch, "scaled_mm", lambda *call, **options: -scaled_mm(*call, **options))
    assert "results are wrong" in failure()


@pytest.mark.parametrize("target", BLACKWELLS, ids=lambda target: f"sm{target.capability}")
def test_the_resources_of_the_launch_that_redoes_marked_rows(target):
    _, redoing = SUBJECT.needs(NEARLY_MXFP8, target)
    assert not resources.faults(redoing, target, mma_gemm.MXFP8.instruction)


def test_a_cap_on_activations_is_never_ignored():
    assert SUBJECT.needs(NEARLY_MXFP8, BLACKWELLS[0])
    assert not SUBJECT.needs(replace(NEARLY_MXFP8, cap=2.0), BLACKWELLS[0])


def test_activations_get_the_smallest_scales_that_do_not_saturate():
    x = (torch.randn(64, 256) * 2.0 ** torch.randint(-40, 40, (64, 1))).bfloat16()
    codes, scale = mxfp8.quantize(x)
    amax = x.float().unflatten(1, (-1, 32)).abs().amax(2)
    assert mxfp8.are_powers_of_two(scale) and ((amax / scale > 224) & (amax / scale <= 448)).all()
    assert torch.equal(codes.float(), (x.float() / scale.repeat_interleave(32, 1)).to(E4M3).float())


@pytest.mark.parametrize(("value", "exponent"), [(0, 1), (torch.nan, 255), (-torch.inf, 255)])
def test_groups_of_zeros_and_of_non_finite_values(value, exponent):
    assert mxfp8.exponents(mxfp8.quantize(torch.full((1, 32), float(value)))[1]).item() == exponent
