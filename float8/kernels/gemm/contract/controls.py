"""The bugs that are planted in products."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor

from float8.contract import controls
from float8.contract.case import BLOCK, ROW, SUMS, Subject
from float8.contract.controls import LOST_NAN, LOW_PRECISION, ROUNDED_IN_CUDA, WRONG_EXPERT, Bug, Control, patched
from float8.contract.memory import as_integers
from float8.kernels.gemm import MATMUL, rounded
from float8.kernels.gemm.contract.products import WIDE_SUMS
from float8.kernels.gemm.cuda import sm90_gemm
from float8.kernels.gemm.problem import Matmul, Multiply
from float8.kernels.runtime.device import Device

DROPPED_TAIL = controls.DROPPED_TAIL.where(lambda case: case.k % 64)
NEIGHBOUR = controls.NEIGHBOUR.where(lambda case: case.block == BLOCK and case.k > 128)
LOST_PARTIAL = Bug("a split-K partial left out").where(
    lambda case: getattr(case.tiling, "splits", 1) > 1 or getattr(case.tiling, "k_warps", 1) > 1
)
EARLY_ROUNDING = Bug("a rounding before the bias").where(
    lambda case: case.has_bias and case.block == ROW and case.n > 100 and case.k < 512
)
OTHER_ROW = Bug("a scale from the neighbouring row")
PAST_GROUP = Bug("a store past a group's end")

_RTX_50 = range(120, 130)
_ROUNDED_IN_CPP = "(Floats)((Words)BF16::round({}) << 16)".format


def _replanned(plan: Callable[[Callable[[Matmul], Multiply], Matmul], Multiply]) -> Callable:
    def plant(subject: Subject, device: Device) -> tuple[Subject, Device]:
        return subject._replace(kernel=replace(subject.kernel, plan=lambda p: plan(subject.kernel.plan, p))), device

    return plant


def _in_the_output(bug: Bug, spoil: Callable[[Tensor, int], Tensor]) -> Control:
    """Plants a bug in a kernel's output. `spoil` takes the reference's output, and how many came before it."""

    def plan(original: Callable[[Matmul], Multiply], p: Matmul) -> Multiply:
        multiply, calls = original(p), itertools.count()
        return lambda operands: [spoil(multiply(operands)[0], next(calls))]

    return Control("reference", bug, _replanned(plan))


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


def _in_the_cpu_kernels() -> Iterator[Control]:
    for patch in (
        (LOW_PRECISION, "weights.high * step[i].high;", f"{{old}} sums[r][i] = {_ROUNDED_IN_CPP('sums[r][i]')};"),
        (controls.DROPPED_TAIL, "block_columns, a.k)", "block_columns, a.k / STEP * STEP)"),
        (controls.NEIGHBOUR, "scales[r][block]", "scales[r][block ? block - a.grid.column_stride : 0]"),
        (Bug(LOST_PARTIAL.name), " + parts[0][3]", ""),
        (
            Bug(EARLY_ROUNDING.name),
            "values.low += bias.low",
            f"values.low = {_ROUNDED_IN_CPP('values.low')} + bias.low",
        ),
    ):
        yield patched("cpu_portable_decode", patch[0], "decode.cpp", *patch[1:])
    yield patched("cpu_portable_decode", LOST_NAN, "formats.h", "bits ^ ((bits + 0x80) & 0x4000)", "bits & 0xBFFF")

    rounded_sums = f"{{old}} for (Floats& sum : *job.sums) sum = {_ROUNDED_IN_CPP('sum')};"
    for name in "cpu_avx512_bf16_gemm", "cpu_avx512_amx_gemm":  # both are gemm.h around a few instructions
        yield patched(name, LOW_PRECISION, "gemm.h", "engine.multiply(job, prefetcher);", rounded_sums)
        yield patched(name, DROPPED_TAIL, "gemm.h", "count_blocks(piece.columns, STEP)", "piece.columns / STEP")
        yield patched(name, NEIGHBOUR, "widening.h", "of_step[step]", "of_step[step ? step - 1 : 0]")
        yield patched(name, LOST_NAN, "widening.h", "(codes + EDGE) & 0x7F", "(codes & 0x7F) + EDGE")
        scaled_sum = "(*sums)[j] * x_scales * scales[j]"
        yield patched(name, EARLY_ROUNDING, "gemm_operands.h", scaled_sum, _ROUNDED_IN_CPP("{old}"))


def _in_the_shared_headers() -> Iterator[Control]:
    on_hopper = "sm90_gemm", "sm90_dequant_gemm", "sm90_mixed_gemm"
    for name in *on_hopper, "cuda_decode", "cuda_mma_gemm", "cuda_mma_mixed_gemm":
        rounded_product = ROUNDED_IN_CUDA("sum * x_scale * scale") + ", 1.f,"
        yield patched(name, EARLY_ROUNDING, "epilogue.cuh", "sum * x_scale, scale,", rounded_product)
        if name in on_hopper[:2]:
            earlier = "min(max(first_column, 128) - 128 +"
            yield patched(name, NEIGHBOUR, "staged_scales.cuh", "min(first_column +", earlier)
        else:
            yield patched(name, NEIGHBOUR, "matmul.cuh", "min(step,", "min(step - (step > 0),")
    for name in on_hopper:
        yield patched(name, DROPPED_TAIL, "scheduler.cuh", "(a.k + STEP - 1) / STEP", "a.k / STEP")
        yield patched(name, LOST_PARTIAL, "split_k.cuh", "int split = 1;", "int split = 2;")


def _in_the_mma_kernels() -> Iterator[Control]:
    adding = "product.add(stage);"
    rounding = f"{{old}} for (auto& w : product.sums) for (auto& t : w) for (float& v : t) v = {ROUNDED_IN_CUDA('v')};"
    # The bound grows with K. On some cards the first case is so long that a tail of 16 would stay within it.
    tail_of_a_short_sum = DROPPED_TAIL.where(lambda case: case.k % 64 and case.k < 4096)
    for name, file, is_whole_step in (
        ("cuda_decode", "decode.cu", "left >= STEP"),
        ("cuda_mma_gemm", "mma_gemm.cu", "stage.column + STEP <= a.k"),
        ("cuda_mma_gemm_mxfp8", "mma_gemm.cu", "stage.column + STEP <= a.k"),
        ("cuda_mma_mixed_gemm", "mma_gemm.cu", "stage.column + STEP <= a.k"),
    ):
        yield patched(name, LOW_PRECISION, file, adding, rounding)
        yield patched(name, LOST_PARTIAL, file, "int warp = 1;", "int warp = 2;")
        yield patched(name, tail_of_a_short_sum, file, adding, f"if ({is_whole_step}) {{old}}")

    yield patched("cuda_decode", LOST_NAN, "decode.cu", "is_nonfinite ?", "false && {old}")
    other_run = Bug("one scale for two groups of 32").where(lambda case: case.block == (1, 32))
    yield patched("cuda_decode", other_run, "decode.cu", "* RUNS + run]", "* RUNS]")
    name, clamped = "cuda_mma_mixed_gemm", "{fminf({old}.x, 448), fminf({old}.y, 448)}"
    yield patched(name, LOST_NAN, "mma_widening.cuh", "FP16::widen_pair(halves)", clamped).only_for(range(89, 1000))
    yield patched(name, LOST_NAN, "mma_widening.cuh", "marks[r] & SIGN_BITS", "false").only_for(range(89))
    in_wide_stages = NEIGHBOUR.where(lambda case: case.block == BLOCK and getattr(case.tiling, "wide_stages", False))
    yield patched(name, in_wide_stages, "mma_stages.cuh", "block = u32(column)", "block = u32(max(column - STEP, 0))")


def _in_the_products_for_groups_of_32() -> Iterator[Control]:
    name, file = "cuda_mma_gemm_mxfp8", "mma_multipliers.cuh"
    yield patched(name, controls.NEIGHBOUR, "matmul.cuh", "min(step,", "min(step - (step > 0),")
    yield patched(name, Bug("one scale for two groups of 32"), file, "half ? pair.y : pair.x", "pair.x")
    other_row = OTHER_ROW.where(lambda case: case.is_mxfp8 and case.block == (1, 32))
    yield patched(name, other_row, file, "w, lane % 2)", "w, 1 - lane % 2)").only_for(_RTX_50)
    cut = Bug("a scale cut to a power of two").where(lambda case: case.has_two_other_scales)
    yield patched(name, cut, file, "(bits & 0x7fffff) == 0", "true").only_for(_RTX_50)
    yield patched("scaled_mm_mxfp8", cut, "mma_gemm.cu", "!has_marked_row(a, tile)", "true").only_for(range(100, 1000))
    unrounded = Bug("activations that are left alone").where(lambda case: not case.has_integers)
    yield Control("rounded_matmul", unrounded, _replanned(lambda _, p: MATMUL.prepare_best(rounded.in_16_bits(p))))


def _in_the_sm90_kernels() -> Iterator[Control]:
    name, file = "sm90_gemm", "sm90_gemm.cu"
    yield patched(
        name, LOW_PRECISION, file, "factors.add(totals[piece][i], sums[i], piece, i)", ROUNDED_IN_CUDA("{old}")
    )
    other_row = OTHER_ROW.where(lambda case: case.block == (1, 128))
    yield patched(name, other_row, "sm90_gemm_scales.cuh", "first_column + run % 2", "first_column")
    first_block = Bug("the first block's scales for all of x").where(
        lambda case: case.activations == "dynamic" and case.block == BLOCK
    )
    yield patched(name, first_block, "sm90_gemm_scales.cuh", "block_of_step<STEP>(a, step)", "0")
    first_span = Bug("the first span's scales for all of the weight").where(
        lambda case: case.block == BLOCK and case.k > 4096 and case.tiling == sm90_gemm.TILINGS[-1]
    )
    yield patched(name, first_span, "sm90_gemm_scales.cuh", "first_step * STEP", "0")

    rounding = f"{{old}} wgmma_wait<0>(), pin(sums); for (float& sum : sums) sum = {ROUNDED_IN_CUDA('sum')}; pin(sums);"
    name, file = "sm90_mixed_gemm", "widening.cuh"
    yield patched(name, LOW_PRECISION, file, "if (step > 1) shared.pipeline.release(last_stage);", rounding)
    clamping = "{old} for (auto& w : widened) for (float& v : w) v = fminf(v, 448);"
    yield patched(name, LOST_NAN, file, "pin(widened[1]);", clamping)

    name, file = "sm90_dequant_gemm", "sm90_dequant_gemm.cu"
    yield patched(name, LOW_PRECISION, file, "dequantize(weights[i % 2], slice);", rounding)
    yield patched(name, LOST_NAN, file, "values[row][0] * scales", "fminf(values[row][0], 448) * scales")
    other_row = OTHER_ROW.where(lambda case: case.block == (1, 32))
    yield patched(name, other_row, file, "? even_row : row(lower)", "? 0 : even_row")


def _in_the_grouped_kernels() -> Iterator[Control]:
    """Plants stores that go one row too far, into rows of no group. They stay in bounds, and nothing mends them."""
    for name, *store in (
        ("sm90_grouped_gemm", "sm90_gemm_store.cuh", "(end_row - row) *", "(end_row + 1 - row) *"),
        ("sm90_grouped_mixed_gemm", "sm90_mixed_gemm.cu", "i < tile.end", "i <= tile.end"),
        ("sm90_grouped_dequant_gemm", "sm90_dequant_gemm.cu", "x_row < rows", "x_row <= rows"),
        ("cuda_grouped_decode", "decode.cu", "X_ROWS, x_rows)", "X_ROWS, x_rows + 1)"),
        ("cuda_grouped_mma_gemm", "mma_gemm.cu", "< tile.end_row", "<= tile.end_row"),
        ("cuda_grouped_mma_gemm_mxfp8", "mma_gemm.cu", "< tile.end_row", "<= tile.end_row"),
        ("cuda_grouped_mma_mixed_gemm", "mma_gemm.cu", "< tile.end_row", "<= tile.end_row"),
    ):
        yield patched(name, WRONG_EXPERT, "scheduler.cuh", "own.column, group,", "own.column, group / 2,")
        yield patched(name, PAST_GROUP, *store)


CONTROLS = [
    _in_the_output(controls.VARYING, _flip_a_bit_once),
    _in_the_output(Bug("a write past the output's end"), _write_past_the_end),
    _in_the_output(Bug("an element left unwritten"), _skip_the_last_element),
    _in_the_output(LOST_NAN, lambda out, _: out.nan_to_num()),
    *_in_the_cpu_kernels(),
    *_in_the_shared_headers(),
    *_in_the_mma_kernels(),
    *_in_the_products_for_groups_of_32(),
    *_in_the_sm90_kernels(),
    *_in_the_grouped_kernels(),
    Control(
        "scaled_mm_row",
        Bug("unpromoted fp8 accumulation", SUMS, lambda case: case == WIDE_SUMS[0]),
        _replanned(lambda original, p: original(replace(p, fast_accumulation=True))),
        capability=90,
    ),
]
