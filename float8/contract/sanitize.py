"""Launches each CUDA kernel a few times, for compute-sanitizer: `python -m float8.contract.sanitize [NAME ...]`.

The operands have no guard bytes, which would hide a stray access from the sanitizer.
"""

import sys
from collections.abc import Sequence

import torch

from float8.contract import gates, registry
from float8.contract.building import build_ahead
from float8.contract.case import SHAPES, Case
from float8.contract.launchers import planned_launches
from float8.contract.memory import Memory
from float8.kernels.entry import Device, describe


def chosen_kernels(device: Device, names: Sequence[str] = ()) -> list[registry.Kernel]:
    """Each with the first shapes case of every variant, which for a forced tiling is ragged on all sides."""
    chosen = []
    for kernel in registry.kernels():
        if kernel.launcher and (not names or kernel.name in names):
            cases: list[Case] = [case for case in kernel.cases if case.gate == SHAPES]
            forced = [case for case in cases if getattr(case, "tiling", None)]
            others = [case for case in cases if case not in forced and (not forced or case.layout != "plain")]
            firsts = planned_launches(kernel.launcher, forced + others, device).values()
            chosen.append(kernel._replace(cases=list(dict.fromkeys(firsts))))
    return chosen


def launch_all(kernels: Sequence[registry.Kernel], device: Device) -> int:
    wrong = 0
    for kernel in kernels:
        for case in kernel.cases:
            print(f"{kernel.name}: {case}", flush=True)
            outputs = case.bind(kernel.entry, device, Memory(device.handle))()
            try:
                for pair in zip(outputs, case.expected(kernel.arithmetic), strict=True):
                    gates.compare(*pair)
            except gates.Violation as violation:
                print(f"    FAIL: {violation}")
                wrong += 1
    print(f"{sum(len(kernel.cases) for kernel in kernels)} cases, {wrong} wrong")
    return wrong


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("float8: error: the sanitizer's cases need a CUDA GPU, and torch sees none")
    if unknown := set(sys.argv[1:]) - set(registry.LAUNCHERS):
        sys.exit(f"float8: error: {', '.join(unknown)} is not one of {', '.join(registry.LAUNCHERS)}")
    gpu = describe(torch.device("cuda", torch.cuda.current_device()))
    chosen = chosen_kernels(gpu, sys.argv[1:])
    build_ahead(chosen, [], gpu)
    sys.exit(launch_all(chosen, gpu) > 0)
