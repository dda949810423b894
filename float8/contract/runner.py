"""Runs kernels through their gates, and controls past theirs."""

import collections
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from float8.contract import gates
from float8.contract.case import GATES, Refused, Subject
from float8.contract.controls import Control
from float8.kernels.registry import playing
from float8.kernels.runtime.device import Device

_MOST_FAILURES_SHOWN = 12


class Outcome(NamedTuple):
    verdict: str  # "pass", "FAIL" or "skip" for a kernel, and "caught" or "MISSED" for a control
    text: str


@contextlib.contextmanager
def _made_current(device: Device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if device.handle.type == "cuda":
            stack.enter_context(torch.cuda.device(device.handle))
        if device.runs_ptx:  # A planted bug stays out of the other operations that a kernel calls.
            stack.enter_context(playing(device._replace(edited_files=())))
        yield


def _spell(error: Exception) -> str:
    lines = str(error).strip().splitlines()[:4]
    return str(error) if isinstance(error, gates.Violation) else f"{type(error).__name__}: {' '.join(lines)}"


def check_kernel(subject: Subject, device: Device) -> Outcome:
    if reason := subject.kernel.disabled_reason():
        return Outcome("skip", reason)
    ran, refusals = collections.Counter[str](), collections.Counter[str]()
    failures, worst = [], 0.0
    for case in subject.cases:
        if case.zero_rows and not ran:
            continue  # hearing the same refusal again would cost gigabytes
        try:
            with _made_current(device):
                worst = max(worst, gates.judge(subject, case, device))
        except Refused as refusal:
            refusals[str(refusal)] += 1
            continue
        except Exception as error:  # noqa: BLE001 - it is reported, and must not hide the other cases
            failures.append(f"{case.gate}: {case}: {_spell(error)}")
        ran[case.gate] += 1
    if not ran:
        return Outcome("skip", refusals.most_common(1)[0][0])
    own_gates = [gate for gate in GATES if any(case.gate == gate for case in subject.cases)]
    failures += [f"{gate}: it accepts none of this gate's cases" for gate in own_gates if not ran[gate]]
    counts = ", ".join(f"{gate} {ran[gate]}" for gate in own_gates)
    if failures:
        shown = failures[:_MOST_FAILURES_SHOWN]
        return Outcome("FAIL", "\n    ".join([f"{counts}; {len(failures)} failed, {len(shown)} shown", *shown]))
    return Outcome("pass", f"{counts}; " + (f"at most {worst:.3f} of the bound" if worst else "exact"))


def applies(control: Control, device: Device) -> bool:
    return control.capability in (None, device.capability) and device.capability in control.capabilities


def check_control(control: Control, subject: Subject, device: Device) -> Outcome:
    """Runs a planted bug. Only a wrong result counts as caught, since a crash proves nothing about a gate."""
    try:
        subject, device = control.plant(subject, device)
        refusal = "no case reaches the bug"
        for case in control.cases(subject):
            try:
                with _made_current(device):
                    share = gates.judge(subject, case, device)
                return Outcome("MISSED", f"{case} stays within {share:.3f} of the bound")
            except Refused as error:
                refusal = str(error)
        return Outcome("MISSED", refusal)
    except gates.Violation as violation:
        return Outcome("caught", str(violation))
    except Exception as error:  # noqa: BLE001 - it is reported, and must not hide the other controls
        return Outcome("MISSED", _spell(error))
