"""The bounds admit right arithmetic and reject wrong arithmetic. Hopper's is simulated, so this needs no GPU."""

import math
from dataclasses import replace

import pytest
import torch

from float8._compat import _torch
from float8.contract import gates, oracle, registry, runner
from float8.contract.case import SHAPES, SUMS, Subject
from float8.contract.memory import Memory
from float8.kernels.gemm import MATMUL
from float8.kernels.gemm import scaled_mm as routes
from float8.kernels.gemm.contract import products
from float8.kernels.gemm.contract.controls import CONTROLS, EARLY_ROUNDING
from float8.kernels.gemm.kernel import MatmulKernel
from float8.kernels.kernel import never_refuses
from float8.kernels.runtime.device import describe

CPU = describe(torch.device("cpu"))
KERNELS = {kernel.name: kernel for kernel in registry.subjects()}
REFERENCE_CASTS = [
    f"reference_{name}" for name in ("quantize", "dequantize", "round_trip", "stochastic_round", "merge_lora")
]
ARITHMETIC = {name: subject.kernel.arithmetic for name, subject in KERNELS.items()}
HARD_SUMS = [case for case in products.COMMON if case.gate == SUMS]


def leading_bit(values):
    return (2.0 ** (torch.frexp(values).exponent - 1).double()).where(values != 0, 0)


def cut(values, leading):
    """Truncates to 13 bits below `leading`."""
    unit = (leading * 2.0**-13).clamp(min=2.0**-200)
    return (values / unit).trunc() * unit


def hopper_sums(x, weight):
    """Each instruction aligns 32 products and the old sum to the largest exponent, and truncates."""
    sums = torch.zeros(len(x), len(weight), 1, dtype=torch.float64)
    for left, right in zip(x.double().split(32, 1), weight.double().split(32, 1), strict=True):
        left_bit, right_bit = (leading_bit(codes).clamp(min=2.0**-6) for codes in (left, right))
        leading = (left_bit[:, None] * right_bit).amax(2, keepdim=True).maximum(leading_bit(sums))
        sums = cut(sums, leading) + cut(left[:, None] * right, leading).sum(2, keepdim=True)
        sums = cut(sums, leading_bit(sums))
    return sums[..., 0].float()


def hopper(promotes, arithmetic=ARITHMETIC["sm90_gemm"]):
    def plan(p):
        def multiply(operands):
            (x, x_scale, x_block), ((qdata, scale, _),), (bias,), *_ = operands
            x_scales, scales = oracle.spread(x_scale, x_block, x.shape), oracle.spread(scale, p.block, qdata.shape)
            total, run = 0, 128 if promotes else p.k
            for k in range(0, p.k, run):
                sums = hopper_sums(x.float()[:, k : k + run], qdata.float()[:, k : k + run])
                total = total + sums * (x_scales[:, k, None] * scales[:, k])
            return [(total if bias is None else total + bias).to(p.dtype)]

        return multiply

    def refusal(p):
        return "no" if p.k % 16 or (p.has_block_scales and p.block[1] % 128) else None

    return Subject(MATMUL, MatmulKernel("hopper", refusal, plan, arithmetic=arithmetic), products.COMMON)


def test_promoted_sums_pass_every_gate():
    kernel = hopper(promotes=True)
    verdict, text = runner.check_kernel(kernel, CPU)
    assert verdict == "pass", text


def test_truncation_needs_its_share_of_the_bound():
    case = products.ProductCase(64, 64, 128, activations="dynamic", dtype=torch.float32)
    gates.judge(hopper(promotes=True, arithmetic=ARITHMETIC["sm90_gemm"]), case, CPU)
    call = case.call(Memory(CPU.handle))
    with pytest.raises(gates.Violation, match="times the bound"):
        gates.compare(
            *case.outputs(hopper(promotes=True).plan(case, call, CPU), call), *case.expected(oracle.Arithmetic())
        )


def test_unpromoted_sums_pass_only_the_bound_of_fast_accumulation():
    case = products.ProductCase(7, 16, 4096, activations="dynamic", gate=SUMS)
    with pytest.raises(gates.Violation, match="256 times the bound"):
        gates.judge(hopper(promotes=False, arithmetic=ARITHMETIC["scaled_mm_row"]), case, CPU)
    fast = replace(case, fast_accumulation=True)
    assert gates.judge(hopper(promotes=False, arithmetic=ARITHMETIC["scaled_mm_row"]), fast, CPU) > 0
    with pytest.raises(gates.Violation):
        gates.judge(hopper(promotes=False, arithmetic=ARITHMETIC["sm90_gemm"]), fast, CPU)


@pytest.mark.parametrize("accumulator", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("terms_at_once", [1, 16, 128, 512])
@pytest.mark.parametrize("case", HARD_SUMS, ids=str)
def test_a_16_bit_accumulator_misses_every_bound_by_100x(accumulator, terms_at_once, case):
    x, weight = (operand.codes * operand.scales for operand in case.quantized_operands())
    total = torch.zeros(case.m, case.n, dtype=accumulator)
    for left, right in zip(x.split(terms_at_once, 1), weight.split(terms_at_once, 1), strict=True):
        total = (total + left @ right.T).to(accumulator)
    assert total.isfinite().all()
    for arithmetic in set(ARITHMETIC.values()):
        if case.activations != "none" or not arithmetic.fp8_run:
            (expected,) = case.expected(arithmetic)
            assert ((total - expected.values).abs() / expected.bound).max() >= 100


def test_small_integers_get_no_allowance_for_truncation():
    for case in products.COMMON:
        if case.has_integers and case.activations != "none" and case.gate == SHAPES:
            (plain,), (fp8,) = case.expected(oracle.Arithmetic()), case.expected(ARITHMETIC["sm90_gemm"])
            assert torch.equal(plain.bound, fp8.bound), case


@pytest.mark.parametrize("control", [c for c in CONTROLS if c.bug.name == EARLY_ROUNDING.name], ids=lambda c: c.kernel)
def test_the_subtlest_control_has_room_to_spare(control):
    kernel = KERNELS[control.kernel]
    case = control.cases(kernel)[0]
    (expected,), bias = case.expected(kernel.kernel.arithmetic), products.operands(case).bias.double()
    rounded_twice = ((expected.values - bias).to(case.dtype) + bias).to(case.dtype)
    assert ((rounded_twice - expected.values).abs() / expected.bound)[0, ::2].max() > 3


@pytest.mark.parametrize("name", [kernel.name for kernel in routes.KERNELS])  # test_mxfp8.py has that route
def test_each_scaled_mm_route_has_cases_at_every_gate(name, monkeypatch):
    def scaled_mm(a, b, a_scale, b_scale, bias, out_dtype, use_fast_accum=False):
        def scaled(codes, scale, block):
            block = [side if count > 1 else 0 for side, count in zip(block, scale.shape, strict=True)]
            return codes.float() * oracle.spread(scale, block, codes.shape)

        out = scaled(a, a_scale, (1, 128)) @ scaled(b, b_scale, (128, 128 if name == "scaled_mm_block" else 1))
        return (out if bias is None else out + bias).to(out_dtype)

    monkeypatch.setattr(_torch, "scaled_mm", scaled_mm)
    monkeypatch.setattr("float8.kernels.gemm.scaled_mm.probe", lambda *_: None)
    verdict, text = runner.check_kernel(KERNELS[name]._replace(cases=products.COMMON), CPU._replace(capability=90))
    assert verdict == "pass", text


def test_the_accelerators_fallback_on_a_cpu():
    kernel = KERNELS["dequantize_matmul"]
    verdict, text = runner.check_kernel(kernel._replace(kernel=replace(kernel.kernel, refusal=never_refuses)), CPU)
    assert verdict == "pass", text


@pytest.mark.parametrize("name", [name for name in KERNELS if name == "reference" or name in REFERENCE_CASTS])
def test_the_large_cases_at_a_small_size(name):
    kernel = next(kernel for kernel in registry.subjects(large=True) if kernel.name == name)
    large = [case for case in kernel.cases if case.zero_rows]
    assert large and all(case.zero_rows * getattr(case, "k", getattr(case, "columns", 0)) >= 2**31 for case in large)
    for case in large:
        assert gates.judge(kernel, replace(case, zero_rows=3), CPU) <= 1


@pytest.mark.parametrize(
    ("actual", "wanted", "bound", "is_right"),
    [
        (1.5, 1, 0.5, True),
        (1.5, 1, 0.49, False),
        (math.nan, 1, 9, False),
        (math.inf, 1, 9, False),
        (math.inf, math.nan, 9, False),
        (math.nan, math.inf, 9, True),
        (math.nan, math.inf, 0, False),
        (-math.inf, math.inf, 9, False),
        (1, 1, math.nan, True),
        (2, 1, math.nan, False),
    ],
)
def test_comparison(actual, wanted, bound, is_right):
    pair = torch.tensor([actual]), oracle.Expected("out", torch.tensor([wanted]).double(), bound)
    if is_right:
        assert gates.compare(*pair) <= 1
    else:
        with pytest.raises(gates.Violation):
            gates.compare(*pair)


def test_a_write_to_an_input_shows():
    memory = Memory(CPU.handle, has_guards=True)
    placed = memory.place(torch.ones(3, 5), "odd")
    assert memory.damage() is None and placed.data_ptr() % 16 and not placed.is_contiguous()
    placed[1, 1] = 2
    assert memory.damage() == "an input [3, 5] or its guard bytes"
