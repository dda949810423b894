"""Fills the disk cache with what a check will launch, on all cores. One at a time, compiling would be most of it."""

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from float8.contract.controls import Control, Patch
from float8.contract.launchers import PlannedLaunch, planned_launches
from float8.contract.registry import Subject
from float8.kernels.runtime.cpu import compiler as cpu_compiler
from float8.kernels.runtime.cpu.loading import Function
from float8.kernels.runtime.cuda import compiler as cuda_compiler
from float8.kernels.runtime.device import Device

Build = Callable[[], object]


def compiler_pool() -> concurrent.futures.ThreadPoolExecutor:
    """Threads are enough, since both compilers run without the interpreter's lock."""
    return concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 16))


def build_ahead(subjects: Sequence[Subject], controls: Sequence[Control], device: Device) -> None:
    """Reports nothing: whatever fails here fails again in the case that needs it."""
    wanted: dict[str, Build] = {}
    for subject in subjects:
        for control in None, *(control for control in controls if control.kernel == subject.name):
            with contextlib.suppress(Exception):
                wanted |= {repr(build): build for build in builds(subject, control, device)}
    with compiler_pool() as pool:
        for build in wanted.values():
            pool.submit(build)


def builds(subject: Subject, control: Control | None, device: Device) -> Iterator[Build]:
    """What the kernel's cases need compiled, or else what the control does."""
    if control and not isinstance(control.plant, Patch):
        return
    files = control.plant.files() if control and isinstance(control.plant, Patch) else {}
    if subject.is_cuda and device.capability:
        for launch in _launches(subject, control, device):
            variant = launch.variant._replace(edited_files=tuple(files.items()))
            yield partial(cuda_compiler.compiled, variant, device.capability)
    elif device.handle.type == "cpu":
        sources = cpu_compiler.read_sources() | files
        for instructions in cpu_compiler.INSTRUCTION_SETS:
            name = subject.name.removeprefix(f"cpu_{instructions.name}_")
            if f"{name}.cpp" in sources and not Function(name, instructions, sources).processor_refusal():
                yield partial(cpu_compiler.library, name, instructions, sources)


def _launches(subject: Subject, control: Control | None, device: Device) -> list[PlannedLaunch]:
    if not control:
        return list(planned_launches(subject.kernel, (case for case in subject.cases if not case.zero_rows), device))
    of_each_case = (planned_launches(subject.kernel, [case], device) for case in control.cases(subject))
    return list(next(filter(None, of_each_case), {}))
