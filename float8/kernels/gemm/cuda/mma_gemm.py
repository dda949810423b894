"""Launches mma_gemm.cu: 16-bit or fp8 activations times an fp8 weight, on any GPU from sm80 on."""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from torch import Tensor

from float8.kernels.costs import Work
from float8.kernels.gemm import kernel
from float8.kernels.gemm.cuda import matmul
from float8.kernels.gemm.mxfp8 import MX
from float8.kernels.gemm.problem import Matmul, Operands
from float8.kernels.kernel import Arithmetic
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import allocator
from float8.recipe import count_blocks

CHUNK = 64  # of mma.cuh
MOST_SHARED_BYTES = 99 * 1024  # all that a block can have on an RTX
_MOST_STAGES = 6


@dataclass(frozen=True)
class Tiling(matmul.Tiling):
    """The macros of mma_gemm.cu by these names."""

    x_is_fp8: bool
    tiles: int
    x_tiles: int
    row_warps: int
    x_warps: int
    k_warps: int
    resident: int = 1  # where the shared memory has room
    run: int = CHUNK
    load_warps: int = 0
    held_tiles: int = 0
    wide_stages: bool = False

    @property
    def mma_warps(self) -> int:
        return self.row_warps * self.x_warps * self.k_warps

    @property
    def shape(self) -> tuple[int, int, int]:
        return 8 * self.x_tiles * self.x_warps, 16 * self.tiles * self.row_warps, self.run * self.k_warps

    @property
    def kind(self) -> Hashable:
        return (self.run, self.load_warps) if self.load_warps else (self.k_warps, self.wide_stages)

    def fits(self, p: Matmul) -> bool:
        """Tells whether there are registers enough.

        Widening takes more before sm89, and so do block scales in groups.
        """
        generation, has_grids = p.device.capability // 10, bool(p.grouping) and p.has_block_scales
        if self.x_is_fp8:
            return not has_grids or self.x_tiles <= 4 or (generation != 10 and (generation != 9 or self.resident == 1))
        if self.load_warps:
            return p.device.capability >= 89 or self.tiles * self.x_tiles * self.mma_warps <= 128
        return not (has_grids and self.wide_stages)

    def scale_rows(self, p: Matmul) -> int:
        rows = math.gcd(p.block[0], 16 * self.tiles)
        return rows if p.has_block_scales and rows % 16 == 0 else 1

    def step_scales(self, p: Matmul) -> int:
        """Returns how often the scales change in a step, which mma_stages.cuh calls STEP_SCALES."""
        return self.k_warps * (2 if self.x_is_fp8 and p.has_mxfp8_groups else 1)

    def stage_bytes(self, p: Matmul) -> int:
        x_rows, rows, step = self.shape
        values = step * (rows * (2 if self.wide_stages else 1) + x_rows * (1 if self.x_is_fp8 else 2))
        if self.wide_stages or not p.has_block_scales:
            return values
        scales = self.step_scales(p) * (rows // self.scale_rows(p) + x_rows * self.x_is_fp8)
        return values + 128 * count_blocks(4 * scales, 128)

    def pipeline(self, p: Matmul) -> tuple[int, int, int]:
        """Returns the resident blocks, and each one's stages and shared memory.

        Fewer stay if three stages would not fit.
        """
        x_rows, rows, _ = self.shape
        for resident in range(self.resident, 0, -1):
            room = min(MOST_SHARED_BYTES, compiler.shared_bytes_per_block(p.device, resident))
            if (stages := (room - 8 * rows - 4 * x_rows - 32) // self.stage_bytes(p)) >= 3:
                break
        return resident, min(stages, _MOST_STAGES), room

    def work(self, p: Matmul) -> Work:
        (x_rows, rows, step), (resident, _, _) = self.shape, self.pipeline(p)
        work = self.mma_work(p, resident, self.mma_warps, self.k_warps, x_bytes=1 if self.x_is_fp8 else 2)
        if self.x_is_fp8:
            work = work._replace(promoted=x_rows * rows * self.step_scales(p))
            if p.has_mxfp8_groups:  # Copying a scale takes an instruction, as copying 16 bytes of values does.
                scales = self.step_scales(p) * (rows // self.scale_rows(p) + x_rows)
                work = work._replace(copied_bytes=work.copied_bytes + 16 * scales)
            return kernel.with_quantizing(p, work)
        weights = rows * step * (1 if self.wide_stages else self.x_warps)  # or else each warp widens for itself
        return work._replace(widened=weights, scaled=weights * p.has_block_scales)


_MIXED_TILINGS = [
    Tiling(False, 2, 4, 2, 1, 2, resident=3),
    Tiling(False, 2, 8, 2, 1, 4, run=32, load_warps=4, held_tiles=3),
    Tiling(False, 3, 8, 2, 1, 4, run=32, load_warps=4, held_tiles=2),
    Tiling(False, 2, 8, 4, 1, 2, load_warps=4, held_tiles=4),
    Tiling(False, 2, 16, 4, 1, 1, load_warps=4, held_tiles=6),
    Tiling(False, 2, 16, 4, 1, 1, resident=2),
    Tiling(False, 4, 8, 2, 4, 1, wide_stages=True),
]
_FP8_SHAPES = (2, 8, 4, 2, 1), (2, 8, 4, 1, 1, 2), (2, 8, 2, 1, 4), (2, 4, 2, 1, 2, 3), (1, 4, 2, 1, 4, 2)
TILINGS = {False: _MIXED_TILINGS, True: [Tiling(True, *shape) for shape in _FP8_SHAPES]}


def _refusal(x_is_fp8: bool, p: Matmul) -> str | None:
    mode_refusal = kernel.fp8_cores_refusal if x_is_fp8 else kernel.weight_only_refusal
    if reason := compiler.refusal(p.device) or mode_refusal(p):
        return reason
    if x_is_fp8 and p.activations == "auto" and _emulates_fp8(p):
        return "this GPU emulates mma.sync in fp8, so quantizing activations does not pay"
    if p.has_block_scales and p.block[1] % CHUNK:
        return f"needs blocks to be a multiple of {CHUNK} wide, not {p.block[1]}"
    return layout_refusal(p)


def _mxfp8_refusal(p: Matmul) -> str | None:
    if reason := compiler.refusal(p.device) or kernel.fp8_cores_refusal(p):
        return reason
    if _emulates_fp8(p):
        return "needs mma.sync in fp8, which this GPU emulates"
    return layout_refusal(p) if p.has_mxfp8_groups else f"needs blocks that are {MX[1]} wide"


def _emulates_fp8(p: Matmul) -> bool:
    return p.device.rates.fp8_mma <= p.device.rates.mma


def layout_refusal(p: Matmul) -> str | None:
    if p.n % 2 or p.k % 16:
        return f"needs N to be even and K a multiple of 16, not {p.n} and {p.k}"
    row_stride, column_stride = p.weight.strides
    if column_stride != 1 or (row_stride | p.weight.group_stride) % 16 or not p.weight.is_aligned:
        return "needs each row of the weight to be contiguous and to start on a 16-byte boundary"
    if row_stride >= 2**32:
        return "needs the weight's rows to be less than 4 GiB apart"
    return matmul.refusal(p)


def plan(p: Matmul, tiling: Tiling, only_marked: bool = False) -> Callable[..., list[Tensor]]:
    """Plans a product. With `only_marked` it is also given a result, and the marks of the weight rows to redo in it."""
    (resident, stages, shared_bytes), x_is_fp8 = tiling.pipeline(p), tiling.x_is_fp8
    macros = {name.upper(): value for name, value in vars(tiling).items()}
    macros |= {"RESIDENT": resident, "STAGES": stages, "SCALE_ROWS": tiling.scale_rows(p), "ONLY_MARKED": only_marked}
    threads = 32 * (tiling.mma_warps + tiling.load_warps)
    launch = matmul.launch("mma_gemm", p, tiling.most_tiles(p), threads, shared_bytes, **macros)
    strides = {"weight_stride": p.weight.strides[0], "weight_group_stride": p.weight.group_stride}
    pack, allocate = matmul.packer("mma_gemm.cu", "Arguments", p, **strides), allocator(p.device, p.out_shape, p.dtype)
    static_strides = (bool(p.grouping), 0) if p.activations == "static" else None

    def multiply(operands: Operands, out: Tensor | None = None, marks: Tensor | None = None) -> list[Tensor]:
        x, (weight,), (bias,), offsets = operands.x, operands.weights, operands.biases, operands.offsets
        out = allocate() if out is None else out
        row_stride, column_stride = (static_strides or x.scale.stride()) if x_is_fp8 else (0, 0)
        arguments = pack(
            x=(x.qdata if x_is_fp8 else x).data_ptr(),
            x_scale=x.scale.data_ptr() if x_is_fp8 else 0,
            x_scale_row_stride=row_stride,
            x_scale_column_stride=column_stride,
            weight=weight.qdata.data_ptr(),
            scale=weight.scale.data_ptr(),
            bias=0 if bias is None else bias.data_ptr(),
            out=out.data_ptr(),
            offsets=0 if offsets is None else offsets.data_ptr(),
            marks=0 if marks is None else marks.data_ptr(),
        )
        launch(arguments)
        return [out]

    return multiply


# The scaled instruction on an RTX 50, and the plain one elsewhere.
_FP8_INSTRUCTION = (
    r"(?s)\.target sm_(12\da.*m16n8k32\.row\.col\.kind::mxf8f6f4\.block_scale|(?!12).*m16n8k32\.row\.col\.f32\.)"
)


def _kernel(name: str, x_is_fp8: bool) -> kernel.MatmulKernel:
    return kernel.MatmulKernel(
        name,
        functools.partial(_refusal, x_is_fp8),
        plan,
        arithmetic=Arithmetic(fp8_run=CHUNK if x_is_fp8 else 0, rounds_blocks=not x_is_fp8),
        tilings=TILINGS[x_is_fp8],
        n_multiple=2,
        instruction=_FP8_INSTRUCTION if x_is_fp8 else r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.",
    )


FP8, MIXED = _kernel("cuda_mma_gemm", True), _kernel("cuda_mma_mixed_gemm", False)
MXFP8 = replace(
    FP8,
    name="cuda_mma_gemm_mxfp8",
    refusal=_mxfp8_refusal,
    arithmetic=Arithmetic(fp8_run=MX[1]),
    layouts=(kernel.ScaleLayout(MX), kernel.ScaleLayout((32, MX[1]))),
)
GROUPED_FP8 = replace(FP8, name="cuda_grouped_mma_gemm", groupings=("offsets",))
GROUPED_MXFP8 = replace(MXFP8, name="cuda_grouped_mma_gemm_mxfp8", groupings=("offsets",))
GROUPED_MIXED = replace(MIXED, name="cuda_grouped_mma_mixed_gemm", groupings=("offsets",))
