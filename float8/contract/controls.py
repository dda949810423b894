"""Planted bugs. Each is made at check time from a real kernel, and one of that kernel's own cases must catch it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from float8.contract.case import BF16, BLOCK, E4M3, NON_FINITE, REPEAT, ROW, SHAPES, SUMS, Case
from float8.contract.launchers import edited_entry
from float8.contract.memory import as_integers
from float8.contract.products import WIDE_SUMS
from float8.contract.registry import Kernel
from float8.kernels import cpu
from float8.kernels.cpu import compiler as cpu_compiler
from float8.kernels.cuda import compiler as cuda_compiler
from float8.kernels.entry import Entry, Multiply, Product

LOW_PRECISION = "a low-precision sum"
DROPPED_TAIL = "a dropped K tail"
NEIGHBOUR = "a scale from the neighbouring block"
LOST_NAN = "a lost NaN"
LOST_PARTIAL = "a split-K partial left out"
EARLY_ROUNDING = "a rounding before the bias"
NEAREST = "nearest in place of stochastic rounding"


@dataclass(frozen=True)
class Patch:
    """Replaces the one place where `old` stands in a file. In `new`, {old} stands for it."""

    file: str
    old: str
    new: str

    def files(self) -> dict[str, str]:
        text = (cpu_compiler.read_sources() | cuda_compiler.read_sources())[self.file]
        if text.count(self.old) != 1:
            raise ValueError(f"{self.file} must hold {self.old!r} once, but holds it {text.count(self.old)} times")
        return {self.file: text.replace(self.old, self.new.replace("{old}", self.old))}

    def __call__(self, kernel: Kernel) -> Entry:
        if kernel.launcher:
            return edited_entry(kernel.launcher, self.files())
        entries = cpu.entries(cpu_compiler.PORTABLE, cpu_compiler.read_sources() | self.files())
        return next(entry for entry in (*entries.products, *entries[1:]) if entry.name == kernel.name)


class Control(NamedTuple):
    kernel: str
    bug: str
    gate: str
    plant: Callable[[Kernel], Entry]
    reaches: Callable[[Any], Any] = lambda case: True  # whether a case runs the planted code
    capability: int | None = None  # the only GPU that has this bug

    def cases(self, kernel: Kernel) -> list[Case]:
        """The first of these that the kernel accepts must catch the bug. Patches are written for these dtypes."""
        usual = (case for case in kernel.cases if (case.gate, case.dtype, case.fp8) == (self.gate, BF16, E4M3))
        return list(filter(self.reaches, usual))


def _with_plan(plan: Callable[[Callable[[Product], Multiply], Product], Multiply]) -> Callable[[Kernel], Entry]:
    return lambda kernel: Entry(kernel.name, kernel.entry.refusal, lambda product: plan(kernel.entry.run, product))


def _with_output(spoil: Callable[[Tensor, int], Tensor]) -> Callable[[Kernel], Entry]:
    """`spoil` takes a product's output, and how many came before it."""

    def plan(run: Callable[[Product], Multiply], product: Product) -> Multiply:
        multiply, calls = run(product), itertools.count()
        return lambda *operands: spoil(multiply(*operands), next(calls))

    return _with_plan(plan)


def _flip_a_bit_once(out: Tensor, calls: int) -> Tensor:
    as_integers(out)[-1, -1] ^= int(calls == 3)
    return out


def _write_past_the_end(out: Tensor, calls: int) -> Tensor:
    out.as_strided((1,), (1,), out.storage_offset() + out.numel()).zero_()
    return out


def _skip_the_last_element(out: Tensor, calls: int) -> Tensor:
    partial = out.new_empty(out.shape)
    partial.view(-1)[:-1] = out.view(-1)[:-1]
    return partial


def _has_blocks(case: Any) -> bool:
    return case.block == BLOCK and case.k > 128


def _splits_k(case: Any) -> bool:
    return case.tiling is not None and case.tiling.splits > 1


def _cpu_decode(bug: str, gate: str, old: str, new: str, file: str = "decode.cpp") -> Control:
    return Control("cpu_portable_decode", bug, gate, Patch(file, old, new))


def _decode(bug: str, gate: str, old: str, new: str, reaches: Callable = lambda case: True) -> Control:
    return Control("cuda_decode", bug, gate, Patch("decode.cu", old, new), reaches)


def _gemm(bug: str, gate: str, file: str, old: str, new: str, reaches: Callable = lambda case: True) -> Control:
    return Control("cuda_gemm", bug, gate, Patch(file, old, new), reaches)


def _mixed_gemm(bug: str, gate: str, old: str, new: str, reaches: Callable = lambda case: True) -> Control:
    return Control("cuda_mixed_gemm", bug, gate, Patch("mixed_gemm.cu", old, new), reaches)


_CPU_BF16 = "(Floats)((Words)BF16::round({}) << 16)".format
_CUDA_BF16 = "BF16::widen(BF16::narrow({}))".format
_HALF_STEPS = "true ? uint4{0x80008000, 0x80008000, 0x80008000, 0x80008000} : {old}"
_PROMOTION = "fmaf(sums[i], factor, totals[i])"
_SECOND_SPLIT = "split_sums.cuh", "int split = 1;", "int split = 2;"

CONTROLS = [
    Control("reference", "a result that varies", REPEAT, _with_output(_flip_a_bit_once)),
    Control("reference", "a write past the output's end", SHAPES, _with_output(_write_past_the_end)),
    Control("reference", "an element left unwritten", SHAPES, _with_output(_skip_the_last_element)),
    Control("reference", LOST_NAN, NON_FINITE, _with_output(lambda out, _: out.nan_to_num())),
    _cpu_decode(
        LOW_PRECISION, SUMS, "weights.high * step[i].high;", f"{{old}} sums[r][i] = {_CPU_BF16('sums[r][i]')};"
    ),
    _cpu_decode(DROPPED_TAIL, SHAPES, "block_columns, a.k)", "block_columns, a.k / STEP * STEP)"),
    _cpu_decode(NEIGHBOUR, SHAPES, "scales[r][block]", "scales[r][block ? block - a.grid.column_stride : 0]"),
    _cpu_decode(LOST_NAN, NON_FINITE, "bits ^ ((bits + 0x80) & 0x4000)", "bits & 0xBFFF", "formats.h"),
    _cpu_decode(LOST_PARTIAL, SHAPES, " + parts[0][3]", ""),
    _cpu_decode(EARLY_ROUNDING, SHAPES, "values.low += bias.low", f"values.low = {_CPU_BF16('values.low')} + bias.low"),
    Control(
        "cpu_portable_stochastic_round",
        NEAREST,
        SHAPES,
        Patch("stochastic_round.cpp", "2 * random + 1", "Ints{} + 0x10000"),
    ),
    _decode(
        LOW_PRECISION,
        SUMS,
        "product.add(stage);",
        f"{{old}} for (auto& w : product.sums) for (auto& t : w) for (float& sum : t) sum = {_CUDA_BF16('sum')};",
    ),
    _decode(DROPPED_TAIL, SHAPES, "product.add(stage);", "if (left >= STEP) {old}", lambda case: case.k % 64),
    _decode(NEIGHBOUR, SHAPES, "i64(block)", "i64(max(block - 1, 0))", _has_blocks),
    _decode(LOST_NAN, NON_FINITE, "row_is_nonfinite ?", "false && {old}"),
    _decode(LOST_PARTIAL, SHAPES, "int warp = 1;", "int warp = 2;", lambda c: c.tiling and c.tiling.k_warps > 1),
    _decode(
        EARLY_ROUNDING,
        SHAPES,
        "total * WEIGHT_GAIN, shared.scale[row]",
        _CUDA_BF16("total * WEIGHT_GAIN * shared.scale[row]") + ", 1.f",
        lambda case: case.has_bias and case.n > 100 and case.k < 512,
    ),
    _gemm(LOW_PRECISION, SUMS, "gemm.cu", _PROMOTION, _CUDA_BF16("{old}")),
    _gemm(DROPPED_TAIL, SHAPES, "gemm.cuh", "(a.k + STEP - 1) / STEP", "a.k / STEP", lambda case: case.k % 128),
    _gemm(
        NEIGHBOUR, SHAPES, "gemm_scales.cuh", "wide_product(block,", "wide_product(block - (block > 0),", _has_blocks
    ),
    _gemm(LOST_PARTIAL, SHAPES, *_SECOND_SPLIT, _splits_k),
    _gemm(
        EARLY_ROUNDING,
        SHAPES,
        "gemm_output.cuh",
        "sums.x * upper, scale.x",
        _CUDA_BF16("sums.x * upper * scale.x") + ", 1.f",
        lambda case: case.has_bias and case.has_integers and case.n > 100 and case.k < 512,
    ),
    _mixed_gemm(
        LOW_PRECISION,
        SUMS,
        "if (step > 1) release(shared.emptied[last_stage]);",
        f"{{old}} wait_for_products<0>(), pin(sums); for (float& sum : sums) sum = {_CUDA_BF16('sum')}; pin(sums);",
    ),
    _mixed_gemm(DROPPED_TAIL, SHAPES, "(a.k + STEP - 1) / STEP", "a.k / STEP", lambda case: case.k % 128),
    _mixed_gemm(NEIGHBOUR, SHAPES, "current, step)", "current, max(step - 1, 0))", _has_blocks),
    _mixed_gemm(
        LOST_NAN, NON_FINITE, "pin(widened[1]);", "{old} for (auto& w : widened) for (float& v : w) v = fminf(v, 448);"
    ),
    Control("cuda_mixed_gemm", LOST_PARTIAL, SHAPES, Patch(*_SECOND_SPLIT), _splits_k),
    _mixed_gemm(
        EARLY_ROUNDING,
        SHAPES,
        "sums[0], scale,",
        _CUDA_BF16("sums[0] * scale") + ", 1.f,",
        lambda case: case.has_bias and case.block == ROW and case.n > 100 and case.k < 512,
    ),
    Control(
        "scaled_mm_row",
        "unpromoted fp8 accumulation",
        SUMS,
        _with_plan(lambda run, product: run(product._replace(fast_accumulation=True))),
        lambda case: case == WIDE_SUMS[0],
        capability=90,
    ),
    Control("cuda_quantize", LOST_NAN, NON_FINITE, Patch("ptx.cuh", "max.NaN.f32", "max.f32")),
    Control("cuda_stochastic_round", NEAREST, SHAPES, Patch("stochastic_round.cu", "random_for_eight", _HALF_STEPS)),
    Control("cuda_merge_lora", NEAREST, SHAPES, Patch("merge_lora.cu", "random_for_eight", _HALF_STEPS)),
]
