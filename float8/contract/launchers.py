"""Private copies of the CUDA launchers, which launch edited source or only note what they would launch.

A copy has its own caches, so the real launchers and other threads never meet what it does.
"""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from float8.contract.case import Case, Refused
from float8.contract.memory import Memory
from float8.kernels.kernel import Kernel
from float8.kernels.runtime.cuda.compiler import Variant
from float8.kernels.runtime.cuda.launch import Launch
from float8.kernels.runtime.device import Device


class PlannedLaunch(NamedTuple):
    variant: Variant
    threads: int
    shared_bytes: int


def _copy(kernel: Kernel, launch: Callable[..., Any], **names: Any) -> Kernel:
    spec = sys.modules[kernel.run.__module__].__spec__
    assert spec and spec.loader
    copy = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    vars(copy).update(Launch=launch, prepared_launch=launch, **names)
    return next(each for each in vars(copy).values() if isinstance(each, Kernel) and each.name == kernel.name)


def edited_kernel(kernel: Kernel, files: dict[str, str]) -> Kernel:
    """The kernel, with these texts in place of the files of their names."""

    def launch(variant: Variant, *arguments: Any) -> Launch:
        return Launch(variant._replace(edited_files=tuple(files.items())), *arguments)

    return _copy(kernel, launch)


def _no_map(*_: Any) -> bytes:
    return b""


def planned_launches(kernel: Kernel, cases: Iterable[Case], device: Device) -> dict[PlannedLaunch, Case]:
    """What the cases would launch on a GPU, which need not exist, each with the first case to do so."""
    noted: list[PlannedLaunch] = []

    def note(variant: Variant, _: Device, blocks: int, threads: int, shared_bytes: int = 0) -> Callable:
        noted.append(PlannedLaunch(variant, threads, shared_bytes))
        return lambda arguments: None

    device = device._replace(handle=torch.device("cpu"))  # so that a product's x is quantized without a launch
    kernel = _copy(kernel, note, describe=lambda _: device, tensor_map=_no_map, operand_maps=_no_map)
    found: dict[PlannedLaunch, Case] = {}
    for case in cases:
        with contextlib.suppress(Refused):
            case.bind(kernel, device, Memory(device.handle))()
        while noted:
            found.setdefault(noted.pop(0), case)
    return found
