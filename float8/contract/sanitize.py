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
from float8.kernels.runtime.device import Device, describe


def chosen_subjects(device: Device, names: Sequence[str] = ()) -> list[registry.Subject]:
    """Each with the first shapes case of every variant, which for a forced tiling is ragged on all sides."""
    chosen = []
    for subject in registry.subjects():
        if subject.is_cuda and (not names or subject.name in names):
            cases: list[Case] = [case for case in subject.cases if case.gate == SHAPES]
            forced = [case for case in cases if getattr(case, "tiling", None)]
            others = [case for case in cases if case not in forced and (not forced or case.layout != "plain")]
            firsts = planned_launches(subject.kernel, forced + others, device).values()
            chosen.append(subject._replace(cases=list(dict.fromkeys(firsts))))
    return chosen


def launch_all(subjects: Sequence[registry.Subject], device: Device) -> int:
    wrong = 0
    for subject in subjects:
        for case in subject.cases:
            print(f"{subject.name}: {case}", flush=True)
            outputs = case.bind(subject.kernel, device, Memory(device.handle))()
            try:
                for pair in zip(outputs, case.expected(subject.arithmetic), strict=True):
                    gates.compare(*pair)
            except gates.Violation as violation:
                print(f"    FAIL: {violation}")
                wrong += 1
    print(f"{sum(len(subject.cases) for subject in subjects)} cases, {wrong} wrong")
    return wrong


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("float8: error: the sanitizer's cases need a CUDA GPU, and torch sees none")
    known = [subject.name for subject in registry.subjects() if subject.is_cuda]
    names = [registry.FORMER_NAMES.get(name, name) for name in sys.argv[1:]]
    if unknown := set(names) - set(known):
        sys.exit(f"float8: error: {', '.join(unknown)} is not one of {', '.join(known)}")
    gpu = describe(torch.device("cuda", torch.cuda.current_device()))
    chosen = chosen_subjects(gpu, names)
    build_ahead(chosen, [], gpu)
    sys.exit(launch_all(chosen, gpu) > 0)
