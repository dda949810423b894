"""Where the contract has not run, a kernel proves itself against the reference once for each kind of call.

A kernel that does not compile, raises or is wrong is passed over from then on. Only these proofs catch errors.
"""

import functools
import math
import platform
import sys
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from float8 import _torch, reference
from float8.kernels.gemm.problem import Matmul, Multiply, Operands
from float8.kernels.kernel import Fault, Kernel, MatmulKernel
from float8.kernels.runtime.device import describe, is_capturing
from float8.quantized import Quantized
from float8.recipe import FORMATS, count_blocks, grid_shape

_SAMPLE_ROWS, _SAMPLE_COLUMNS, _SAMPLE_GROUPS = 160, 256, 3

# By the kernel's name and the kind of call: why it failed, or None if it passed.
verdicts: dict[tuple[str, Hashable], str | None] = {}
faulty_kernels: set[str] = set()


@functools.cache
def contract_has_run_on(device: torch.device) -> bool:
    if device.type == "cpu":
        return sys.platform == "linux" and platform.machine() == "x86_64"
    return sys.platform == "linux" and describe(device).capability == 90 and str(torch.version.cuda).startswith("13.")


def _needs_proof(kernel: Kernel, device: torch.device) -> bool:
    return (kernel.depends_on_torch_build or not contract_has_run_on(device)) and not kernel.is_reference


def _verdict(kernel: Kernel, kind: Hashable, device: torch.device, fault_of: Callable[[], str | None]) -> str | None:
    if (kernel.name, kind) in verdicts:
        return verdicts[kernel.name, kind]
    if is_capturing(device):
        warnings.warn("float8: call once before capturing a CUDA graph, or it gets slower kernels", stacklevel=1)
        return "has not proved itself, and cannot while a CUDA graph is captured"
    try:
        with _torch.DisableAutocast():
            fault = fault_of()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # noqa: BLE001 - the next kernel answers
        fault = "it raised " + " ".join(f"{type(error).__name__}: {error}".splitlines()[:2])
    reason = verdicts[kernel.name, kind] = Fault(f"failed its proof on first use: {fault}") if fault else None
    return reason


def reported(kernel: Kernel, reason: str | None) -> str | None:
    """Warns of the first fault of each kernel."""
    if isinstance(reason, Fault) and kernel.name not in faulty_kernels:
        faulty_kernels.add(kernel.name)
        warnings.warn(f"float8: another kernel runs in place of {kernel.name}: {reason}", stacklevel=1)
    return reason


def product_failure(kernel: MatmulKernel, p: Matmul, prepare: Callable[..., Multiply]) -> str | None:
    """Why the kernel is not trusted with the product. `prepare` takes it, a product, and perhaps a tiling."""
    if not _needs_proof(kernel, p.device.handle):
        return None
    # A small product that runs the same compiled code.
    tiling = (kernel.choose_tiling(p),) if kernel.choose_tiling else ()
    rows = min(p.m, _SAMPLE_ROWS)
    sample = _resized(p, rows, min(p.n, _SAMPLE_COLUMNS + p.n % 16), min(p.groups, _SAMPLE_GROUPS))
    kind = replace(sample, batch_shape=()), rows.bit_length(), tiling

    def fault() -> str | None:
        operands, expected = _sample_operands(sample, kernel)
        actual = prepare(kernel, sample, *tiling)(operands)[0].view(expected.shape).float()
        # Results are about 0.15 in size, whatever k is. Rounding stays well under these bounds.
        wrong = int(actual.isclose(expected, rtol=0.02, atol=0.01).logical_not().sum())
        return f"{wrong} of {actual.numel()} results are wrong" if wrong else None

    return _verdict(kernel, kind, p.device.handle, fault)


def _resized(p: Matmul, m: int, n: int, groups: int) -> Matmul:
    strides, grid = (1, n) if p.weight.strides[1] != 1 else (p.k, 1), grid_shape((n, p.k), p.block)
    weight = p.weight._replace(n=n, strides=strides, scale_strides=(grid[1], 1))
    if p.grouping:
        weight = weight._replace(group_stride=n * p.k, scale_group_stride=math.prod(grid))
    return replace(p, batch_shape=(m, 1) if p.grouping == "ids" else (m,), weights=(weight,), groups=groups)


def _sample_operands(p: Matmul, kernel: MatmulKernel) -> tuple[Operands, Tensor]:
    """Random operands, and the reference's result. They draw nothing from the user's random numbers."""
    device = p.device.handle
    generator = torch.Generator(device).manual_seed(0)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=device).uniform_(low, high, generator=generator)

    # Codes of either sign from the whole finite range but its top.
    codes = (uniform(0, 120, p.groups, p.n, p.k).char() - 128 * (uniform(0, 2, p.n, p.k) < 1).char()).clamp(min=-127)
    qdata = (codes.mT.contiguous().mT if p.weight.strides[1] != 1 else codes).view(p.weight.dtype)
    scale = uniform(1, 2, *grid_shape(qdata.shape, p.block)) / FORMATS[p.weight.dtype].largest
    x = (uniform(-1, 1, p.m, p.k) * uniform(1, 2, p.m, 1) / math.sqrt(p.k)).to(p.dtype)
    if kernel.arithmetic.is_mxfp8:  # other scales would not reach it, and such an x loses nothing to its rounding
        scale, x = scale.log2().floor().exp2(), (x * 1024).to(torch.float8_e4m3fn).to(p.dtype) / 1024
    bias = uniform(-0.1, 0.1, p.groups, p.n).to(p.dtype) if p.weight.has_bias else None
    input_scale = uniform(1, 2, p.groups, 1, 1) / (100 * math.sqrt(p.k)) if p.activations == "static" else None

    def own(stack: Tensor | None, group: int) -> Any:
        return None if stack is None else stack[group]

    def rounded(rows: Tensor, group: int) -> Quantized:
        return reference.quantize_activations(rows, p.block, p.weight.dtype, own(input_scale, group), p.activation_cap)

    size, expected = count_blocks(p.m, p.groups), []
    for group, rows in enumerate(x.split(size)):
        if kernel.multiplies_fp8 or p.must_quantize_activations:
            rows = reference.dequantize(*rounded(rows, group), torch.float32)
        expected.append(reference.linear(rows, qdata[group], scale[group], p.block, own(bias, group)).float())

    operands = Operands(rounded(x, 0) if p.x_is_fp8 else x, (Quantized(qdata, scale, p.block),), (bias,), input_scale)
    if p.grouping == "ids":
        operands = operands._replace(ids=torch.arange(p.m, device=device)[:, None] // size)
    elif p.grouping:
        operands = operands._replace(offsets=(size * torch.arange(1, p.groups + 1, device=device)).clamp(max=p.m).int())
    else:
        operands = Operands(operands.x, (Quantized(qdata[0], scale[0], p.block),), (own(bias, 0),), own(input_scale, 0))
    return operands, torch.cat(expected)


def run_first_able(kernels: Sequence[Kernel], question: Sequence[Any], arguments: Sequence[Any]) -> Any:
    return first_able(kernels, question, arguments).run(*arguments)


def first_able(kernels: Sequence[Kernel], question: Sequence[Any], arguments: Sequence[Any]) -> Kernel:
    """For a job that is no product, whose last kernel is its reference. `question` is what a refusal takes."""
    *faster, last = kernels
    for kernel in faster:
        reason = kernel.disabled_reason() or kernel.refusal(*question) or _job_failure(kernel, last, arguments)
        if not reported(kernel, reason):
            return kernel
    return last


def _job_failure(kernel: Kernel, reference_kernel: Kernel, arguments: Sequence[Any]) -> str | None:
    """These jobs write to none of their arguments, so the first call that holds real values is the proof."""
    first = arguments[0]
    if not _needs_proof(kernel, first.device):
        return None
    kind = first.device, first.shape[1:][-1:], *map(_kind_of, arguments)
    if (kernel.name, kind) in verdicts:
        return verdicts[kernel.name, kind]
    if not is_capturing(first.device) and not (first.view(torch.uint8) if first.itemsize == 1 else first).any():
        return "zeros would prove nothing"

    def fault() -> str | None:
        actual, expected = (_torch.tree_leaves(each.run(*arguments)) for each in (kernel, reference_kernel))
        pairs = [pair for pair in zip(actual, expected, strict=True) if pair[1] is not None]
        return None if all(_agree(*pair, kernel.is_exact) for pair in pairs) else "its result is not the reference's"

    return _verdict(kernel, kind, first.device, fault)


def _kind_of(argument: Any) -> Hashable:
    """Bounds, indices and adapters choose no code."""
    if isinstance(argument, Tensor):
        return argument.dtype
    is_option = isinstance(argument, tuple) and all(isinstance(part, int | str) for part in argument)
    return argument if is_option or isinstance(argument, torch.dtype) else None


def _agree(actual: Tensor, expected: Tensor, is_exact: bool) -> bool:
    if expected.itemsize == 1:
        actual, expected = reference.decode(actual), reference.decode(expected)
    if is_exact:
        return torch.allclose(actual, expected, rtol=0, atol=0, equal_nan=True)
    actual, expected = (each.float().nan_to_num(0, 0, 0) for each in (actual, expected))
    return bool((actual - expected).abs().sum() <= 0.02 * expected.abs().sum())
