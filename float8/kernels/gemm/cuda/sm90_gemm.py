"""Launches sm90_gemm.cu: fp8 activations times an fp8 weight on Hopper's tensor cores."""

from collections.abc import Hashable
from dataclasses import replace

from torch import Tensor

from float8.kernels.costs import Work
from float8.kernels.gemm import kernel
from float8.kernels.gemm.cuda import matmul, sm90
from float8.kernels.gemm.problem import Matmul, Multiply, Operands
from float8.kernels.kernel import Arithmetic
from float8.kernels.runtime.cuda.launch import allocator, operand_maps, scale_map, tensor_map
from float8.recipe import count_blocks

_GROUPED_LOADING = 1.5  # as measured. Few blocks share an expert's weights, so more of their loads miss L2


class Tiling(sm90.Tiling):
    @property
    def consumers(self) -> int:
        return 2 if self.x_rows == 256 else self.x_rows // 64

    @property
    def kind(self) -> Hashable:
        return self.x_rows, min(self.splits, 3), self.shares_x

    def fits(self, p: Matmul) -> bool:
        """Three consumers leave too few registers to find groups and to copy a scale for each row."""
        return not (self.consumers == 3 and p.grouping and sm90.has_short_blocks(p))

    def is_plausible(self, p: Matmul) -> bool:
        """No tile is lower than 64 rows, so those serve the fewest rows too."""
        return super().is_plausible(p) or (self.x_rows == 64 and p.rows_per_group < 64)

    def work(self, p: Matmul) -> Work:
        work, sums = self.wgmma_work(p, 4 * self.consumers, x_bytes=1), self.x_rows * self.weight_rows
        return kernel.with_quantizing(p, work)._replace(
            tiles=work.waves * self.resident,  # blocks start while x is quantized, and crowd together even with room
            l2_bytes=work.l2_bytes * (_GROUPED_LOADING if p.grouping else 1),
            promoted=sums,
            loaded_scales=sums * sm90.has_short_blocks(p),
        )


TILINGS = [
    *(Tiling(64, *shape, resident=2) for shape in ((32, 2), (32, 4), (64, 1), (64, 2), (128, 1))),
    *(Tiling(64, weight_rows, splits) for weight_rows, splits in ((64, 1), (64, 2), (96, 1))),
    *(Tiling(128, weight_rows, splits) for weight_rows in (64, 96, 128) for splits in (1, 2)),
    *(Tiling(192, weight_rows, splits) for weight_rows, splits in ((64, 2), (96, 1), (96, 2), (128, 1), (128, 2))),
    Tiling(128, 160),
    Tiling(128, 192),
    Tiling(256, 128),  # On products of one wave a pair starts too slowly, and this is 3% faster.
    Tiling(256, 128, shares_x=True),
]
GROUPED_TILINGS = [
    Tiling(64, 128, resident=2),
    *(Tiling(x_rows, 128, shares_x=True) for x_rows in (64, 128, 192, 256)),
    Tiling(128, 192),
]


def plan(p: Matmul, tiling: Tiling) -> Multiply:
    x_rows, weight_rows, consumers = tiling.x_rows, tiling.weight_rows, tiling.consumers
    is_wide = tiling.resident * (x_rows // 64 + consumers) * weight_rows >= 512
    moves_registers = (consumers > 1 or p.has_block_scales) and is_wide
    launch = tiling.launch(
        "sm90_gemm",
        p,
        threads=128 * consumers + (128 if moves_registers else 32 + sm90.SCALE_THREADS * p.has_block_scales),
        # Small tiles leave room for the blocks of quantize.cu, so that each kernel can start while the other runs.
        spare_bytes=8192 if x_rows * weight_rows < 128 * 192 else 0,
        TILE_M=x_rows,
        TILE_N=weight_rows,
        SHARES_X=tiling.shares_x,
        SHORT_BLOCKS=sm90.has_short_blocks(p),
        # With short blocks a thread needs a scale for every four columns. The largest tiles have no room for all.
        HELD_SCALES=weight_rows // 4 if weight_rows <= 96 or x_rows * weight_rows <= 128 * 128 else 8,
    )
    pack = matmul.packer("sm90_gemm.cu", "Arguments", p, weight_group_rows=sm90.group_rows(p))
    x_layout = p.m, p.k, p.k, x_rows >> tiling.shares_x
    weight_layout = sm90.stacked_rows(p), p.k, p.weight.strides[0], weight_rows
    out_layout = p.m, 2 * p.n, 2 * p.n, (16, 2 * (32 if weight_rows % 64 else 64))
    static_strides, device = (bool(p.grouping), 0) if p.activations == "static" else None, p.device.handle.index
    allocate = allocator(p.device, p.out_shape, p.dtype)
    x_grid, may_map_scales = (count_blocks(p.k, p.block[1]), p.m), p.has_block_scales and not p.grouping

    def multiply(operands: Operands) -> list[Tensor]:
        x, (weight,), (bias,), offsets = operands.x, operands.weights, operands.biases, operands.offsets
        out = allocate()
        row_stride, column_stride = static_strides or x.scale.stride()
        x_scale = x.scale.data_ptr()
        # TMA takes them if each step's scales are contiguous, and start on a 16-byte boundary.
        has_map = (
            may_map_scales and row_stride == 1 and column_stride >= p.m and (4 * column_stride | x_scale) % 16 == 0
        )
        arguments = pack(
            x=operand_maps(device, x.qdata.data_ptr(), *x_layout),
            weight=operand_maps(device, weight.qdata.data_ptr(), *weight_layout),
            out=out.data_ptr(),
            offsets=0 if offsets is None else offsets.data_ptr(),
            out_map=tensor_map(device, out.data_ptr(), *out_layout),
            has_x_scale_map=has_map,
            x_scale_map=scale_map(device, x_scale, *x_grid, column_stride, x_rows) if has_map else b"",
            x_scale=x_scale,
            x_scale_row_stride=row_stride,
            x_scale_column_stride=column_stride,
            scale=weight.scale.data_ptr(),
            bias=0 if bias is None else bias.data_ptr(),
        )
        launch(arguments)
        return [out]

    return multiply


KERNEL = kernel.MatmulKernel(
    "sm90_gemm",
    lambda p: kernel.fp8_cores_refusal(p) or sm90.refusal(p, narrowest_block=sm90.STEP),
    plan,
    arithmetic=Arithmetic(fp8_run=sm90.STEP),
    tilings=TILINGS,
    layouts=(*kernel.ROW_AND_BLOCK_SCALES, kernel.ScaleLayout((1, 128))),
    n_multiple=sm90.N_MULTIPLE,
    instruction=r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k32\.f32\.e4m3\.",
)
GROUPED = replace(KERNEL, name="sm90_grouped_gemm", groupings=("offsets",), tilings=GROUPED_TILINGS)
