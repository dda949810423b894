"""What a product's kernel declares beyond what every kernel does, and the refusals that several have in common."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from float8.kernels import costs
from float8.kernels.gemm.problem import Matmul
from float8.kernels.kernel import Kernel
from float8.recipe import WHOLE, Block, count_blocks

_LIBRARY_TILE = 128


class ScaleLayout(NamedTuple):
    block: Block
    is_transposed: bool = False  # whether the weight's columns are contiguous, as a gradient finds them


ROW_AND_BLOCK_SCALES = ScaleLayout((128, 128)), ScaleLayout((1, WHOLE))


@dataclass(frozen=True, eq=False, kw_only=True)
class MatmulKernel(Kernel):
    is_exact: bool = False
    groupings: tuple[str | None, ...] = (None,)  # those of a Matmul that it takes
    # Siblings with equal keys are planned together. Each must still give the bytes that it gives alone.
    sharing_key: Callable[[Matmul], Hashable] | None = None
    layouts: Sequence[ScaleLayout] = ROW_AND_BLOCK_SCALES  # those that compile to different code
    n_multiple: int = 1

    @property
    def multiplies_fp8(self) -> bool:
        """Tells whether the kernel takes x as Quantized [m, k]. Its biases then start on 16-byte boundaries."""
        return self.arithmetic.fp8_run > 0


def fp8_cores_refusal(p: Matmul) -> str | None:
    if not p.device.capability:
        return "needs an NVIDIA GPU"
    if p.device.capability < 89:
        return f"needs fp8 tensor cores (sm89 or newer), and this GPU is sm{p.device.capability}"
    return "NVIDIA's tensor cores do not read e4m3fnuz" if p.weight.dtype == torch.float8_e4m3fnuz else None


def weight_only_refusal(p: Matmul) -> str | None:
    if p.must_quantize_activations:
        return f"does not quantize activations, and the recipe's are {p.activations!r}"
    return None


def with_quantizing(p: Matmul, work: costs.Work) -> costs.Work:
    """Adds the launch that rounds x to fp8. For experts it is mostly part of a step that a mixture takes anyway."""
    size = p.m * p.k * (1 if p.grouping else 3)
    return work if p.x_is_fp8 else work._replace(small_launches=1, small_launch_bytes=size)


def library_work(p: Matmul, rate: float, value_bytes: int) -> costs.Work:
    """Returns the work of one of torch's GEMMs, at one of the device's `Rates`."""
    row_tiles = count_blocks(p.m, _LIBRARY_TILE)
    if p.device.capability == 90 and value_bytes == 1 and row_tiles > 1:
        row_tiles += row_tiles % 2  # As measured, an odd number of them takes as long as the next even one.
    tiles = count_blocks(row_tiles * count_blocks(p.n, _LIBRARY_TILE), p.device.multiprocessors)
    size = value_bytes * (p.m + p.n) * p.k + p.dtype.itemsize * p.m * p.n
    # The rates are those of whole kernels, so they already hold every latency but that of the first tile.
    return costs.Work(size, tiles, waves=1, steps=1, warps=2**10, tensor_cycles=_LIBRARY_TILE**2 * p.k / rate)
