"""Planted bugs. Each is made at check time from a real kernel, and one of that kernel's own cases must catch it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from float8.contract.case import BF16, BLOCK, E4M3, NON_FINITE, REPEAT, ROW, SHAPES, SUMS, Case
from float8.contract.launchers import edited_kernel
from float8.contract.memory import as_integers
from float8.contract.registry import Subject
from float8.kernels import cpu
from float8.kernels.gemm.contract.products import WIDE_SUMS
from float8.kernels.gemm.problem import Matmul, Multiply
from float8.kernels.kernel import Kernel
from float8.kernels.runtime.cpu import compiler as cpu_compiler
from float8.kernels.runtime.cuda import compiler as cuda_compiler
from float8.recipe import Block

LOW_PRECISION = "a low-precision sum"
DROPPED_TAIL = "a dropped K tail"
NEIGHBOUR = "a scale from the neighbouring block"
OTHER_ROW = "a scale from the neighbouring row"
OTHER_RUN = "one scale for two groups of 32"
LOST_NAN = "a lost NaN"
LOST_PARTIAL = "a split-K partial left out"
EARLY_ROUNDING = "a rounding before the bias"
WRONG_EXPERT = "a row sent to the wrong expert"
PAST_GROUP = "a store past a group's end"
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

    def __call__(self, subject: Subject) -> Kernel:
        if subject.is_cuda:
            return edited_kernel(subject.kernel, self.files())
        (instructions,) = (each for each in cpu.KERNELS if subject.name.startswith(f"cpu_{each.name}_"))
        matmuls, *casts = cpu.kernels(instructions, cpu_compiler.read_sources() | self.files())
        return next(kernel for kernel in (*matmuls, *casts) if kernel.name == subject.name)


class Control(NamedTuple):
    kernel: str
    bug: str
    gate: str
    plant: Callable[[Subject], Kernel]
    reaches: Callable[[Any], Any] = lambda case: True  # whether a case runs the planted code
    capability: int | None = None  # the only GPU that has this bug

    def cases(self, subject: Subject) -> list[Case]:
        """The first of these that the kernel accepts must catch the bug. Patches are written for these dtypes."""
        usual = (case for case in subject.cases if (case.gate, case.dtype, case.fp8) == (self.gate, BF16, E4M3))
        return list(filter(self.reaches, usual))


def _with_plan(plan: Callable[[Callable[[Matmul], Multiply], Matmul], Multiply]) -> Callable[[Subject], Kernel]:
    return lambda subject: replace(subject.kernel, run=lambda product: plan(subject.kernel.run, product))


def _with_output(spoil: Callable[[Tensor, int], Tensor]) -> Callable[[Subject], Kernel]:
    """`spoil` takes a product's output, and how many came before it."""

    def plan(run: Callable[[Matmul], Multiply], product: Matmul) -> Multiply:
        multiply, calls = run(product), itertools.count()
        return lambda operands: [spoil(multiply(operands)[0], next(calls))]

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


def _has_block(block: Block) -> Callable[[Any], bool]:
    return lambda case: case.block == block


def _cpu_decode(bug: str, gate: str, old: str, new: str, file: str = "decode.cpp") -> Control:
    return Control("cpu_portable_decode", bug, gate, Patch(file, old, new))


def _cpu_gemm(name: str) -> list[Control]:
    """Both kernels are gemm.h around a few instructions, and these bugs lie in what they share."""
    rounded_sums = f"for (Floats& sum : *job.sums) sum = {_CPU_BF16('sum')};"
    scaled_sum = "(*sums)[j] * x_scales * scales[j]"
    bugs = [
        (LOW_PRECISION, SUMS, "gemm.h", "engine.multiply(job, prefetcher);", "{old}" + rounded_sums),
        (DROPPED_TAIL, SHAPES, "gemm.h", "count_blocks(piece.columns, STEP)", "piece.columns / STEP"),
        (NEIGHBOUR, SHAPES, "widening.h", "of_step[step]", "of_step[step ? step - 1 : 0]"),
        (LOST_NAN, NON_FINITE, "widening.h", "(codes + EDGE) & 0x7F", "(codes & 0x7F) + EDGE"),
        (EARLY_ROUNDING, SHAPES, "gemm_operands.h", scaled_sum, _CPU_BF16("{old}")),
    ]
    return [Control(name, bug, gate, Patch(*patch), _REACHES.get(bug, lambda case: True)) for bug, gate, *patch in bugs]


def _cuda_product(name: str, file: str, *own: tuple[str, str, str, str]) -> list[Control]:
    """`own` are bugs in its file, each with its gate and patch. The others lie in what all products include."""
    shared = [
        (NEIGHBOUR, SHAPES, _STAGED_NEIGHBOUR if name in ("sm90_gemm", "sm90_dequant_gemm") else _NEIGHBOURING_STEP),
        (EARLY_ROUNDING, SHAPES, Patch("epilogue.cuh", "sum * x_scale, scale,", _ROUNDED_PRODUCT)),
    ]
    if name.startswith("sm90"):
        shared += [
            (DROPPED_TAIL, SHAPES, Patch("scheduler.cuh", "(a.k + STEP - 1) / STEP", "a.k / STEP")),
            (LOST_PARTIAL, SHAPES, Patch("split_k.cuh", "int split = 1;", "int split = 2;")),
        ]
    bugs = [*((bug, gate, Patch(file, old, new)) for bug, gate, old, new in own), *shared]
    return [Control(name, bug, gate, patch, _REACHES.get(bug, lambda case: True)) for bug, gate, patch in bugs]


_CPU_BF16 = "(Floats)((Words)BF16::round({}) << 16)".format
_CUDA_BF16 = "BF16::widen(BF16::narrow({}))".format
_HALF_STEPS = "true ? uint4{0x80008000, 0x80008000, 0x80008000, 0x80008000} : {old}"
_ROUNDED_PRODUCT = _CUDA_BF16("sum * x_scale * scale") + ", 1.f,"
_NEIGHBOURING_STEP = Patch("matmul.cuh", "min(step,", "min(step - (step > 0),")
_STAGED_NEIGHBOUR = Patch("staged_scales.cuh", "min(first_column +", "min(max(first_column, 128) - 128 +")
_REACHES: dict[str, Callable[[Any], Any]] = {
    DROPPED_TAIL: lambda case: case.k % 64,
    NEIGHBOUR: lambda case: case.block == BLOCK and case.k > 128,
    LOST_PARTIAL: lambda case: getattr(case.tiling, "splits", 1) > 1 or getattr(case.tiling, "k_warps", 1) > 1,
    EARLY_ROUNDING: lambda case: case.has_bias and case.block == ROW and case.n > 100 and case.k < 512,
}
_ROUNDED_SUMS = f"for (auto& w : product.sums) for (auto& t : w) for (float& sum : t) sum = {_CUDA_BF16('sum')};"
_MMA_BUGS = [
    (LOW_PRECISION, SUMS, "product.add(stage);", "{old}" + _ROUNDED_SUMS),
    (LOST_PARTIAL, SHAPES, "int warp = 1;", "int warp = 2;"),
]
_MMA_GEMM_BUGS = [*_MMA_BUGS, (DROPPED_TAIL, SHAPES, "product.add(stage);", "if (stage.column + STEP <= a.k) {old}")]
_GROUPED_SM90 = "sm90_grouped_gemm", "sm90_grouped_mixed_gemm", "sm90_grouped_dequant_gemm"
_GROUPED_MMA = "cuda_grouped_mma_gemm", "cuda_grouped_mma_mixed_gemm"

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
    *_cpu_gemm("cpu_avx512_bf16_gemm"),
    *_cpu_gemm("cpu_avx512_amx_gemm"),
    Control(
        "cpu_portable_stochastic_round",
        NEAREST,
        SHAPES,
        Patch("stochastic_round.cpp", "2 * random + 1", "Ints{} + 0x10000"),
    ),
    *_cuda_product(
        "cuda_decode",
        "decode.cu",
        *_MMA_BUGS,
        (DROPPED_TAIL, SHAPES, "product.add(stage);", "if (left >= STEP) {old}"),
        (LOST_NAN, NON_FINITE, "is_nonfinite ?", "false && {old}"),
    ),
    *_cuda_product("cuda_mma_gemm", "mma_gemm.cu", *_MMA_GEMM_BUGS),
    *_cuda_product("cuda_mma_mixed_gemm", "mma_gemm.cu", *_MMA_GEMM_BUGS),
    Control(
        "cuda_mma_mixed_gemm",
        LOST_NAN,
        NON_FINITE,
        Patch("mma_widening.cuh", "FP16::widen_pair(halves)", "{fminf({old}.x, 448), fminf({old}.y, 448)}"),
    ),
    Control(
        "cuda_mma_mixed_gemm",
        NEIGHBOUR,
        SHAPES,
        Patch("mma_stages.cuh", "block = u32(column)", "block = u32(max(column - STEP, 0))"),
        lambda case: case.block == BLOCK and getattr(case.tiling, "wide_stages", False),
    ),
    *_cuda_product(
        "sm90_gemm",
        "sm90_gemm.cu",
        (
            LOW_PRECISION,
            SUMS,
            "factors.add(totals[piece][i], sums[i], piece, i)",
            _CUDA_BF16("{old}"),
        ),
    ),
    *_cuda_product(
        "sm90_mixed_gemm",
        "widening.cuh",
        (
            LOW_PRECISION,
            SUMS,
            "if (step > 1) shared.pipeline.release(last_stage);",
            f"{{old}} wgmma_wait<0>(), pin(sums); for (float& sum : sums) sum = {_CUDA_BF16('sum')}; pin(sums);",
        ),
        (
            LOST_NAN,
            NON_FINITE,
            "pin(widened[1]);",
            "{old} for (auto& w : widened) for (float& v : w) v = fminf(v, 448);",
        ),
    ),
    *_cuda_product(
        "sm90_dequant_gemm",
        "sm90_dequant_gemm.cu",
        (
            LOW_PRECISION,
            SUMS,
            "dequantize(weights[i % 2], slice);",
            f"{{old}} wgmma_wait<0>(), pin(sums); for (float& sum : sums) sum = {_CUDA_BF16('sum')}; pin(sums);",
        ),
        (
            LOST_NAN,
            NON_FINITE,
            "values[row][0] * scales",
            "fminf(values[row][0], 448) * scales",
        ),
    ),
    Control(
        "sm90_gemm",
        OTHER_ROW,
        SHAPES,
        Patch("sm90_gemm.cu", "first_column + run % 2", "first_column"),
        _has_block((1, 128)),
    ),
    Control(
        "sm90_gemm",
        "the first block's scales for all of x",
        SHAPES,
        Patch("sm90_gemm.cu", "block_of_step<STEP>(a, step)", "0"),
        lambda case: case.m % 4 == 0 and _has_block((128, 128))(case),
    ),
    Control(
        "sm90_dequant_gemm",
        OTHER_ROW,
        SHAPES,
        Patch("sm90_dequant_gemm.cu", "? even_row : row(lower)", "? 0 : even_row"),
        _has_block((1, 32)),
    ),
    Control("cuda_decode", OTHER_RUN, SHAPES, Patch("decode.cu", "* RUNS + run]", "* RUNS]"), _has_block((1, 32))),
    *(
        Control(name, WRONG_EXPERT, SHAPES, Patch("scheduler.cuh", "own.column, group,", "own.column, group / 2,"))
        for name in (*_GROUPED_SM90, "cuda_grouped_decode", *_GROUPED_MMA)
    ),
    # By one row, into those that no group has: they stay in bounds, and no later store mends them.
    Control(
        "sm90_grouped_gemm",
        PAST_GROUP,
        SHAPES,
        Patch("sm90_gemm_store.cuh", "(end_row - row) *", "(end_row + 1 - row) *"),
    ),
    Control(
        "sm90_grouped_mixed_gemm", PAST_GROUP, SHAPES, Patch("sm90_mixed_gemm.cu", "i < tile.end", "i <= tile.end")
    ),
    Control(
        "sm90_grouped_dequant_gemm", PAST_GROUP, SHAPES, Patch("sm90_dequant_gemm.cu", "x_row < rows", "x_row <= rows")
    ),
    Control("cuda_grouped_decode", PAST_GROUP, SHAPES, Patch("decode.cu", "X_ROWS, x_rows)", "X_ROWS, x_rows + 1)")),
    *(
        Control(name, PAST_GROUP, SHAPES, Patch("mma_gemm.cu", "< tile.end_row", "<= tile.end_row"))
        for name in _GROUPED_MMA
    ),
    *(
        Control("sm90_feed_forward", bug, gate, Patch(file, old, new))
        for bug, gate, file, old, new in (
            # Only its weights: with the wrong count of finished tiles, the kernel would wait for ever.
            (WRONG_EXPERT, SHAPES, "sm90_feed_forward.cu", "task.group * p.weight", "task.group / 2 * p.weight"),
            (NEIGHBOUR, SHAPES, "matmul.cuh", "min(step,", "min(step - (step > 0),"),
            (DROPPED_TAIL, SHAPES, "sm90_feed_forward.cu", "(product(a).k + STEP - 1) / STEP", "product(a).k / STEP"),
            (
                LOST_NAN,
                NON_FINITE,
                "activation.cuh",
                "eight.narrow(",
                "for (float& v : values) v = fmaxf(v, -9e4f);{old}",
            ),
        )
    ),
    Control(
        "cuda_sort_by_expert",
        WRONG_EXPERT,
        SHAPES,
        Patch("sort_by_expert.cu", "= position + own;", "= position + own - 1;"),
    ),
    Control(
        "cuda_activate",
        LOST_NAN,
        NON_FINITE,
        Patch("activation.cuh", "= activation_of(values[i])", "= fmaxf(activation_of(values[i]), -1.f)"),
    ),
    Control(
        "cuda_weighted_sum",
        LOW_PRECISION,
        SHAPES,
        Patch(
            "weighted_sum.cu",
            "sums[j] += values[j] * weights[i]",
            "sums[j] = " + _CUDA_BF16("sums[j] + values[j] * weights[i]"),
        ),
    ),
    Control(
        "scaled_mm_row",
        "unpromoted fp8 accumulation",
        SUMS,
        _with_plan(lambda run, product: run(replace(product, fast_accumulation=True))),
        lambda case: case == WIDE_SUMS[0],
        capability=90,
    ),
    Control("cuda_quantize", LOST_NAN, NON_FINITE, Patch("ptx.cuh", "max.NaN.f32", "max.f32")),
    Control("cuda_stochastic_round", NEAREST, SHAPES, Patch("stochastic_round.cu", "random_for_eight", _HALF_STEPS)),
    Control("cuda_merge_lora", NEAREST, SHAPES, Patch("merge_lora.cu", "random_for_eight", _HALF_STEPS)),
]
