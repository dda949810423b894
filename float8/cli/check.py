"""Prove every kernel on this machine, and show that planted bugs are caught."""

import argparse
import collections
import importlib.metadata
import platform

import torch

from float8.cli import speed
from float8.contract import cards, registry, runner
from float8.kernels.runtime.cpu import compiler as cpu_compiler
from float8.kernels.runtime.cuda import compiler as cuda_compiler
from float8.kernels.runtime.device import Device, describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1; default: the current CUDA GPU, or else the CPU")
    parser.add_argument("--only", nargs="+", default=(), metavar="KERNEL", help="check just these kernels")
    parser.add_argument("--every-tiling", action="store_true", help="force every CUDA tiling, not one of each kind")
    parser.add_argument("--large", action="store_true", help="add cases past 2^31 elements, which need 8 GB")
    parser.add_argument("--verbose", action="store_true", help="show how each control was caught")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--as", dest="card", choices=cards.CARDS, help="run that older card's code and routes on this GPU"
    )
    mode.add_argument("--speed", action="store_true", help="check nothing, and time every kernel that could run")


def run(arguments: argparse.Namespace) -> int:
    device, subjects = _device(arguments.device), registry.subjects(arguments.every_tiling, arguments.large)
    names = [subject.name for subject in subjects]
    if unknown := [name for name in arguments.only if name not in names]:
        raise ValueError(f"no kernel is called {unknown[0]}; they are {', '.join(sorted(names))}")
    subjects = [subject for subject in subjects if subject.name in (arguments.only or names)]
    heading = _versions(device)
    if card := cards.CARDS.get(arguments.card):
        device = cards.played_by(device, card)
        heading += f"\nas an {card.name}: PTX for {arguments.card}, {card.multiprocessors} multiprocessors"
    controls = [control for control in registry.controls() if runner.applies(control, device)]
    print(heading, flush=True)
    if arguments.speed:
        for line in speed.tables(device):
            print(line, flush=True)
        return 0
    registry.build_ahead(subjects, controls, device)

    width, verdicts, checked = max(map(len, names)), collections.Counter[str](), {}

    def show(verdict: str, name: str, text: str) -> None:
        verdicts[verdict] += 1
        print(f"{verdict:6} {name:{width}} {text}", flush=True)

    for subject in subjects:
        verdict, text = runner.check_kernel(subject, device)
        show(verdict, subject.name, text)
        if verdict != "skip":
            checked[subject.name] = subject
    for control in controls:
        if control.kernel in checked:
            verdict, text = runner.check_control(control, checked[control.kernel], device)
            detail = f": {text}" if arguments.verbose or verdict != "caught" else ""
            show(verdict, control.kernel, f"{control.bug.name}, at {control.bug.gate}{detail}")

    passed, failed, caught, missed = (verdicts[verdict] for verdict in ("pass", "FAIL", "caught", "MISSED"))
    print(
        f"SUMMARY: {passed + failed} kernels, {passed} pass, {failed} fail; "
        f"{caught + missed} controls, {caught} caught, {missed} missed"
    )
    return int(failed > 0 or missed > 0 or not passed)


def _device(name: str | None) -> Device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on how torch was built
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"cannot use the device {name!r}: {reason}") from None
    return describe(probe.device)


def release() -> str:
    """Names this release of float8. The command also runs from a checkout that is not installed."""
    version = next((found.version for found in importlib.metadata.distributions(name="float8")), "(not installed)")
    return f"float8 {version}"


def _versions(device: Device) -> str:
    software = f"{release()}, torch {torch.__version__}, Python {platform.python_version()}"
    hardware = str(device.handle)
    if device.handle.type == "cuda":
        hardware += f": {torch.cuda.get_device_name(device.handle)}"
    if device.capability:
        hardware += f", sm{device.capability}, CUDA {torch.version.cuda}"
        if not cuda_compiler.nvrtc_refusal(device.capability):
            from cuda.bindings import nvrtc

            hardware += ", NVRTC {}.{}".format(*cuda_compiler.checked(nvrtc.nvrtcVersion()))
    elif device.handle.type == "cpu":
        try:
            compiler = cpu_compiler.find_compiler().version.partition("\n")[0]
        except cpu_compiler.BuildError:
            compiler = "no C++ compiler"
        hardware += f": {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {compiler}"
    return f"{software}\n{hardware}"
