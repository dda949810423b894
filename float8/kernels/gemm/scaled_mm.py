"""fp8 x fp8 products through `torch._scaled_mm`, with its limits per GPU and per torch build."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from float8 import reference
from float8._compat import _torch
from float8.kernels import costs
from float8.kernels.gemm import activations
from float8.kernels.gemm.kernel import MatmulKernel, fp8_cores_refusal, library_work, with_quantizing
from float8.kernels.gemm.problem import Matmul, Multiply, Operands
from float8.kernels.kernel import Arithmetic, aligned
from float8.recipe import WHOLE, Quantized, grid_shape

# Takes x, the weight, a bias and the description.
Mode = Callable[[Quantized, Quantized, Tensor | None, Matmul], Tensor]

_LARGE = 5 * 10**10  # multiplications. Below this, fast accumulation would cost accuracy and gain next to nothing
_FAST_ACCUMULATION_GAIN = 1.25  # with no sums to promote, a library comes near the tensor cores' own rate


def _multiply(x: Tensor, weight: Tensor, x_scale: Tensor, scale: Tensor, bias: Tensor | None, p: Matmul) -> Tensor:
    return _torch.scaled_mm(x, weight.T, x_scale, scale, bias, out_dtype=p.dtype, use_fast_accum=p.fast_accumulation)


def tensor_wise(x: Quantized, weight: Quantized, bias: Tensor | None, p: Matmul) -> Tensor:
    return _multiply(x.qdata, weight.qdata, aligned(x.scale), aligned(weight.scale), bias, p)


def row_wise(x: Quantized, weight: Quantized, bias: Tensor | None, p: Matmul) -> Tensor:
    scale = aligned(reference.scales_of_rows(weight.scale, p.block, slice(0, p.n), p.k).expand(p.n, 1))
    if bias is None and p.dtype == torch.float16:  # with none, torch's CUTLASS kernel writes the bits of bfloat16
        bias = scale.new_zeros(p.n, dtype=p.dtype)
    return _multiply(x.qdata, weight.qdata, aligned(x.scale.expand(p.m, 1)), scale.view(1, -1), bias, p)


def block_wise(x: Quantized, weight: Quantized, bias: Tensor | None, p: Matmul) -> Tensor:
    qdata, x_scale = x.qdata, x.scale
    if padding := -p.m % 4:  # cuBLAS reads the rows' scales in fours, and some torch versions let it read past the end
        qdata = F.pad(qdata.view(torch.uint8), (0, 0, 0, padding)).view(qdata.dtype)
        x_scale = F.pad(x_scale, (0, 0, 0, padding))
    scales = x_scale.T.contiguous().T, aligned(weight.scale).T
    return _torch.scaled_mm(qdata, weight.qdata.T, *scales, bias, out_dtype=p.dtype)[: p.m]  # no fast accumulation


def _tensor_wise_refusal(p: Matmul) -> str | None:
    fits = p.block == (WHOLE, WHOLE) and p.activations == "static"
    return None if fits else "needs one scale for the weight and a static one for the activations"


def _row_wise_refusal(p: Matmul) -> str | None:
    if p.device.capability == 89 and torch.__version__ < (2, 12):  # type: ignore[operator]
        return "needs torch 2.12 on sm89: earlier ones ignore the current stream, and can hang"
    return "needs one scale for each whole row" if p.has_block_scales else None


def _block_wise_refusal(p: Matmul) -> str | None:
    if p.block != (128, 128) or p.activations == "static":
        return "needs 128 x 128 blocks and dynamic activation scales"
    if p.device.capability != 90:
        return f"needs sm90, and this GPU is sm{p.device.capability}"
    # The blocks along K are read in fours too, and torch versions disagree on how to pad them.
    return None if p.k % 512 == 0 else f"needs K to be a multiple of 512, not {p.k}"


def common_refusal(p: Matmul) -> str | None:
    if reason := fp8_cores_refusal(p):
        return reason
    if p.dtype == torch.float64:
        return "does not take torch.float64"
    if p.n % 16 or p.k % 16:
        return f"needs N and K to be multiples of 16, not {p.n} and {p.k}"
    if p.weight.strides != (p.k, 1) or not p.weight.is_aligned:
        return "needs a contiguous weight that starts on a 16-byte boundary"
    return None


def _microseconds(mode: Mode, p: Matmul) -> float:
    is_fast = p.fast_accumulation and not p.has_block_scales and p.m * p.n * p.k >= _LARGE
    gain = _FAST_ACCUMULATION_GAIN if is_fast else 1
    rate = p.device.rates.row_wise_library if mode is row_wise else p.device.rates.fp8_library
    return costs.microseconds(with_quantizing(p, library_work(p, gain * rate, 1)), p.device)


def _plan(mode: Mode, p: Matmul) -> Multiply:
    adds_bias_itself = p.dtype != torch.float32  # torch refuses a bias with a float32 result

    def multiply(operands: Operands) -> list[Tensor]:
        x, (weight,), (bias,) = operands.x, operands.weights, operands.biases
        out = mode(x, weight, bias, p) if bias is None or adds_bias_itself else mode(x, weight, None, p).add_(bias)
        return [out.view(p.out_shape).data]  # no longer a view

    return multiply


@functools.cache
def probe(mode: Mode, p: Matmul) -> str | None:
    """Tries the mode, since nothing reports whether this build of torch has it. Its absence is no fault."""
    zeros = functools.partial(torch.zeros, device=p.device.handle)
    scale = zeros(grid_shape((p.n, p.k), p.block), dtype=torch.float32)
    weight = Quantized(zeros(p.n, p.k, dtype=p.weight.dtype), scale, p.block)
    bias = zeros(p.n, dtype=p.dtype) if p.weight.has_bias else None
    input_scale = zeros(1, 1, dtype=torch.float32) + 1 if p.activations == "static" else None
    try:
        x = activations.quantized(p, zeros(p.m, p.k, dtype=p.dtype), input_scale)
        _plan(mode, p)(Operands(x, (weight,), (bias,)))
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        return "this torch build refuses it: " + str(error).partition("\n")[0]
    return None


def _sample_of(p: Matmul) -> Matmul:
    """Returns a small product of the same kind, the same for every shape."""
    m, n, k = 32, 256, 512
    block = p.block if p.block in ((128, 128), (WHOLE, WHOLE)) and p.k > p.block[1] else (1, WHOLE)
    weight = p.weight._replace(n=n, strides=(k, 1), scale_strides=(0, 0))
    return replace(p, batch_shape=(m,), k=k, block=block, weights=(weight,))


def _kernel(name: str, mode: Mode, own_refusal: Callable[[Matmul], str | None]) -> MatmulKernel:
    return MatmulKernel(
        name,
        lambda p: common_refusal(p) or own_refusal(p),
        functools.partial(_plan, mode),
        arithmetic=Arithmetic(fp8_run=128, obeys_fast_accumulation=mode is not block_wise, may_round_before_bias=True),
        proves_itself="always",  # it changes with torch's build
        estimate=functools.partial(_microseconds, mode),
        trial=lambda p: probe(mode, _sample_of(p)),
    )


KERNELS = [
    _kernel("scaled_mm_tensor", tensor_wise, _tensor_wise_refusal),
    _kernel("scaled_mm_row", row_wise, _row_wise_refusal),
    _kernel("scaled_mm_block", block_wise, _block_wise_refusal),
]
