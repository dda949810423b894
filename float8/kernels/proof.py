"""Where the contract has not run, a kernel proves itself against the reference once for each kind of call.

A kernel that does not compile, raises or is wrong is passed over from then on. Only these proofs catch errors.
"""

import platform
import sys
import warnings
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from float8 import reference
from float8._compat import _torch
from float8.kernels.kernel import Fault, Kernel
from float8.kernels.runtime.device import Device, is_capturing
from float8.kernels.specs import TensorSpec
from float8.recipe import FORMATS

# By the kernel's name, the sample and the tiling: why it failed, or None if it passed.
verdicts: dict[tuple[str, Hashable, Hashable], str | None] = {}
postponed: set[str] = set()  # kernels for which others stand in until a CUDA graph's capture ends
warned_of: set[str] = set()  # the names of kernels, and their faults


def contract_has_run_on(device: Device) -> bool:
    if device.handle.type == "cpu":
        return sys.platform == "linux" and platform.machine() == "x86_64"
    return sys.platform == "linux" and device.capability == 90 and str(torch.version.cuda).startswith("13.")


def failure(operation: Any, kernel: Kernel, problem: Any) -> str | None:
    """Returns why the kernel is not trusted with the problem."""
    device = operation.device(problem)
    is_known = kernel.proves_itself == "on new hardware" and contract_has_run_on(device)
    if is_known or kernel.is_reference or kernel.proves_itself == "never":
        return None
    sample, tiling = problem.sample(), kernel.best_tiling(problem)
    key = kernel.name, sample, tiling
    if key in verdicts:
        return verdicts[key]
    if is_capturing(device.handle):
        postponed.add(kernel.name)
        warnings.warn("float8: call once before capturing a CUDA graph, or it gets slower kernels", stacklevel=1)
        return "has not proved itself, and cannot while a CUDA graph is captured"
    try:
        with _torch.DisableAutocast():
            call, expected = operation.example(kernel, sample)
            actual = operation.prepare(kernel, sample, tiling)(call)
            pairs = zip(_torch.tree_leaves(actual), _torch.tree_leaves(expected), strict=True)
            wrong = sum(_count_wrong(*pair, kernel.is_exact) for pair in pairs if pair[1] is not None)
        fault = f"{wrong} of its results are wrong" if wrong else None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # noqa: BLE001 - the next kernel answers
        fault = "it raised " + " ".join(f"{type(error).__name__}: {error}".splitlines()[:2])
    verdicts[key] = Fault(f"failed its proof on first use: {fault}") if fault else None
    return verdicts[key]


def _count_wrong(actual: Tensor, expected: Tensor, is_exact: bool) -> int:
    relative = 0.02
    if expected.dtype in FORMATS:  # an inexact value may round to the next code
        actual, expected, relative = reference.decode(actual), reference.decode(expected), torch.finfo(actual.dtype).eps
    if is_exact:
        return int((~actual.isclose(expected, rtol=0, atol=0, equal_nan=True)).sum())
    typical = float(expected.float().square().mean().sqrt())
    return int((~actual.float().isclose(expected.float(), rtol=relative, atol=0.05 * typical)).sum())


def warn_of_fault(kernel: Kernel, reason: str | None) -> str | None:
    """Gives the reason back. Each kernel gets one warning at most, and so does a fault that several share."""
    if isinstance(reason, Fault) and warned_of.isdisjoint((kernel.name, reason)):
        warned_of.update((kernel.name, reason))
        warnings.warn(f"float8: another kernel runs in place of {kernel.name}: {reason}", stacklevel=1)
    return reason


def random_call(specs: Any, generator: torch.Generator, field: str = "") -> Any:
    """Returns the same nested tuples, with a random tensor for each spec.

    It draws nothing from the user's random numbers.
    """
    if not isinstance(specs, tuple):
        return specs
    if not isinstance(specs, TensorSpec):
        fields = zip(specs, getattr(specs, "_fields", [field] * len(specs)), strict=True)
        return tuple.__new__(type(specs), [random_call(part, generator, name) for part, name in fields])
    offset = 0 if specs.is_aligned else 1
    span = offset + 1 + sum((size - 1) * stride for size, stride in zip(specs.shape, specs.strides, strict=True))
    values = torch.rand(span, generator=generator, dtype=torch.float32, device=generator.device)
    if field == "scale":
        values = (1 + values) / 448
    elif field == "positions":
        values = torch.cat([values[:offset].long(), values[offset:].argsort()])
    elif not specs.dtype.is_floating_point:
        values = 3 * values
    else:  # cubes, so that small magnitudes are common too
        values = (2 * values - 1) ** 3 * (240 if specs.dtype.itemsize == 1 else 1)
    as_bytes = values.to(specs.dtype).view(torch.uint8).to(specs.device.handle)  # some devices cannot copy fp8
    return as_bytes.view(specs.dtype).as_strided(specs.shape, specs.strides, offset)
