"""Calls quantize.cpp, dequantize.cpp and stochastic_round.cpp, which are built for each instruction set."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8.kernels.casts.problems import Dequantize, Quantize, StochasticRound
from float8.kernels.kernel import Kernel, Run
from float8.kernels.runtime.cpu.compiler import INSTRUCTION_SETS, InstructionSet
from float8.kernels.runtime.cpu.loading import Library, dtype_codes, grid_packer, struct_of
from float8.kernels.specs import TensorSpec
from float8.recipe import Block, grid_shape

Function = Callable[[bytes], None]


def _pack(name: str, dense: torch.dtype, fp8: torch.dtype, **fields: object) -> bytes:
    return struct_of(f"{name}.cpp").pack(dense=dtype_codes()[dense], fp8=dtype_codes()[fp8], **fields)


def _quantize(function: Function, call: Quantize) -> tuple[Tensor, Tensor]:
    x, block, dtype, amax_min, amax_max, scale = call
    qdata = x.new_empty(x.shape, dtype=dtype)
    scales = x.new_zeros(grid_shape(x.shape, block), dtype=torch.float32) if scale is None else scale
    grid = grid_packer(scales.stride(), block, x.shape)(scales=scales.data_ptr())
    matrix = {"x": x.data_ptr(), "row_stride": x.stride(0), "rows": len(x), "columns": x.shape[1]}
    scaling = {"grid": grid, "has_stored_scales": scale is not None, "amax_min": amax_min, "amax_max": amax_max}
    function(_pack("quantize", x.dtype, dtype, qdata=qdata.data_ptr(), **matrix, **scaling))
    return qdata, scales


def dequantize_into(
    function: Function, out: Tensor, qdata: Tensor, scale: Tensor, block: Block, corner: tuple[int, int] = (0, 0)
) -> Tensor:
    """Fills the contiguous `out` with the piece of the matrix that starts at `corner`. It may cut through blocks."""
    grid = grid_packer(scale.stride(), block, qdata.shape)(scales=scale.data_ptr())
    matrix = {"qdata": qdata.data_ptr(), "row_stride": qdata.stride(0), "grid": grid}
    piece = {"first_row": corner[0], "first_column": corner[1], "rows": len(out), "columns": out.shape[1]}
    function(_pack("dequantize", out.dtype, qdata.dtype, out=out.data_ptr(), **matrix, **piece))
    return out


def _dequantize(function: Function, call: Dequantize) -> Tensor:
    qdata, scale, block, dtype = call
    return dequantize_into(function, qdata.new_empty(qdata.shape, dtype=dtype), qdata, scale, block)


def _stochastic_round(function: Function, call: StochasticRound) -> Tensor:
    x = call.x.contiguous()
    codes = x.new_empty(x.shape, dtype=call.dtype)
    addresses = {"x": x.data_ptr(), "codes": codes.data_ptr(), "seed": call.seed.data_ptr()}
    function(_pack("stochastic_round", x.dtype, call.dtype, **addresses, count=x.numel(), first_index=call.first_index))
    return codes


def _kernel(name: str, run: Callable[[Function, Any], Any], instructions: InstructionSet) -> Kernel:
    library = Library(name, instructions)

    def refusal(problem: Any) -> str | None:
        source: TensorSpec = problem[0]
        if reason := library.refusal(source.device, problem.dtype if name == "dequantize" else source.dtype):
            return reason
        is_contiguous = name == "stochastic_round" or source.strides[1] == 1
        return None if source.numel() and is_contiguous else "needs rows that are contiguous and not empty"

    def plan(problem: Any) -> Run:
        function = library.load(problem[0].device)
        return lambda call: run(function, call)

    return Kernel(f"cpu_{instructions.name}_{name}", refusal, plan, trial=lambda p: library.build_refusal(p[0].device))


QUANTIZE = [_kernel("quantize", _quantize, each) for each in INSTRUCTION_SETS]
DEQUANTIZE = [_kernel("dequantize", _dequantize, each) for each in INSTRUCTION_SETS]
STOCHASTIC_ROUND = [_kernel("stochastic_round", _stochastic_round, each) for each in INSTRUCTION_SETS]
