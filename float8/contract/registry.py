"""Walks the registry of operations, each of which brings its own cases and controls."""

import concurrent.futures
import contextlib
import importlib
import os
from collections.abc import Sequence
from typing import Any

from float8.contract.case import Subject
from float8.contract.controls import Control
from float8.contract.survey import SpeedCase
from float8.kernels.registry import OPERATIONS, Operation
from float8.kernels.runtime.device import Device


def subjects(every_tiling: bool = False, large: bool = False) -> list[Subject]:
    found = []
    for operation in OPERATIONS:
        for kernel in operation.kernels:
            cases = importlib.import_module(operation.contract).cases(operation, kernel, every_tiling)
            found.append(Subject(operation, kernel, [case for case in cases if large or not case.zero_rows]))
    return found


def controls() -> list[Control]:
    modules = dict.fromkeys(operation.contract for operation in OPERATIONS)
    return [control for module in modules for control in importlib.import_module(module).CONTROLS]


def speed_cases(device: Device) -> list[tuple[Operation, SpeedCase]]:
    """Returns the cases of those operations whose contract module has a function `speed_cases`."""
    found = []
    for operation in OPERATIONS:
        if own_cases := getattr(importlib.import_module(operation.contract), "speed_cases", None):
            found += [(operation, case) for case in own_cases(operation, device)]
    return found


def compiler_pool() -> concurrent.futures.ThreadPoolExecutor:
    """Returns a pool of threads, which is enough since both compilers run without the interpreter's lock."""
    return concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 16))


def build_ahead(subjects: Sequence[Subject], controls: Sequence[Control], device: Device) -> None:
    """Fills the disk cache on all cores. It reports nothing: whatever fails here fails again in its own case."""
    needs: list[Any] = []
    for subject in subjects:
        with contextlib.suppress(Exception):
            needs += (need for case in subject.cases if not case.zero_rows for need in subject.needs(case, device))
            needs += (need for each in controls if each.kernel == subject.name for need in each.needs(subject, device))
    build(needs)


def build(needs: Sequence[Any]) -> None:
    """Builds what a dry run has noted, on all cores."""
    with compiler_pool() as pool:
        for need in dict.fromkeys(needs):
            pool.submit(need.build)
