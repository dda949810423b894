"""Launches each CUDA kernel a few times, for compute-sanitizer: `python -m float8.contract.sanitize [NAME ...]`.

The operands have no guard bytes, which would hide a stray access from the sanitizer.
"""

import sys
from collections.abc import Collection, Sequence

import torch

from float8.contract import gates, registry
from float8.contract.case import SHAPES, Case, Subject
from float8.contract.memory import Memory
from float8.kernels.runtime.device import Device, describe


def chosen_subjects(device: Device, names: Collection[str] = ()) -> list[Subject]:
    """Gives each CUDA kernel the first shapes case of every variant. For a forced tiling it is ragged all round."""
    chosen = []
    for subject in registry.subjects():
        if subject.kernel.is_cuda and (not names or subject.name in names):
            cases = [case for case in subject.cases if case.gate == SHAPES]
            forced = [case for case in cases if case.tiling]
            others = [case for case in cases if not case.tiling and (not forced or case.layout != "plain")]
            firsts: dict[object, Case] = {}
            for case in forced + others:
                firsts |= {launch: case for launch in subject.needs(case, device) if launch not in firsts}
            chosen.append(subject._replace(cases=list(dict.fromkeys(firsts.values()))))
    return chosen


def launch_all(subjects: Sequence[Subject], device: Device) -> int:
    wrong = 0
    for subject in subjects:
        for case in subject.cases:
            print(f"{subject.name}: {case}", flush=True)
            call = case.call(Memory(device.handle))
            outputs = case.outputs(subject.plan(case, call, device), call)
            try:
                for pair in zip(outputs, case.expected(subject.kernel.arithmetic), strict=True):
                    gates.compare(*pair)
            except gates.Violation as violation:
                print(f"    FAIL: {violation}")
                wrong += 1
    print(f"{sum(len(subject.cases) for subject in subjects)} cases, {wrong} wrong")
    return wrong


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("float8: error: the sanitizer's cases need a CUDA GPU, and torch sees none")
    known = [subject.name for subject in registry.subjects() if subject.kernel.is_cuda]
    names = sys.argv[1:]
    if unknown := set(names) - set(known):
        sys.exit(f"float8: error: {', '.join(unknown)} is not one of {', '.join(known)}")
    gpu = describe(torch.device("cuda", torch.cuda.current_device()))
    chosen = chosen_subjects(gpu, names)
    registry.build_ahead(chosen, [], gpu)
    sys.exit(launch_all(chosen, gpu) > 0)
