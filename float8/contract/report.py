"""The table of a survey's results, in Markdown. It holds all that benchmarks/costs.py needs to refit a card."""

import re
from collections.abc import Iterable, Iterator

import torch

from float8.contract import registry
from float8.contract.survey import Result, Way
from float8.kernels.runtime.device import Device

_NOISE = 1.03  # Repeated timings differ by about this much.
_CARD = re.compile(r"sm(\d+), (\d+) multiprocessors, ([\d.]+) MHz, ([\d.]+) GB/s, (not a )?GeForce")


def heading(device: Device) -> Iterator[str]:
    yield "Every kernel that could have run, in microseconds, as kernel/tiling and with our choice first"
    if device.capability:
        yield (
            f"on sm{device.capability}, {device.multiprocessors} multiprocessors, {device.megahertz:.0f} MHz, "
            f"{device.bandwidth / 1000:.0f} GB/s, {'GeForce' if device.is_geforce else 'not a GeForce'}"
        )
    yield "\n| Operation | Case | Dense | Ours over the fastest | Times |"
    yield "|---|---|---|---|---|"


def row(result: Result) -> str:
    dense = "" if result.dense_time is None else f"{result.dense_time:.2f}"
    times = ", ".join(f"{way.name} {time:.2f}" for way, time in result.times.items())
    return f"| {result.operation.name} | {result.case.label} | {dense} | {result.loss:.2f} | {times} |"


def losses(results: Iterable[Result]) -> Iterator[str]:
    """Yields the cases in which our choice was not the fastest, with the worst one first."""
    lost = sorted((result for result in results if result.loss > _NOISE), key=lambda result: -result.loss)
    if not lost:
        yield f"Our choice was within {_NOISE - 1:.0%} of the fastest in every case."
        return
    yield "Our choice was not the fastest in these cases:\n"
    for each in lost:
        names = f"{each.chosen.name} takes {each.loss:.2f} times as long as {each.fastest.name}"
        yield f"- {each.operation.name}, {each.case.label}: {names}"


def read(text: str) -> tuple[Device, list[Result]]:
    """Reads a pasted table, whatever stands around it. Cases and ways that no longer exist are passed over."""
    if not (card := _CARD.search(text)):
        raise ValueError("the text lacks the line above the table that describes an NVIDIA GPU")
    sizes = int(card[1]), int(card[2]), float(card[3]), 1000 * float(card[4])
    device = Device(torch.device("cuda", 0), *sizes, is_geforce=not card[5])
    cases = {(operation.name, case.label): (operation, case) for operation, case in registry.speed_cases(device)}
    results = []
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if len(cells) != 5 or (cells[0], cells[1]) not in cases:
            continue
        operation, case = cases[cells[0], cells[1]]
        every_way = (Way(kernel, tiling) for kernel in operation.kernels for tiling in (None, *kernel.tilings))
        known = {way.name: way for way in every_way}
        times = {known[name]: float(time) for name, time in re.findall(r"([\w/]+) ([\d.]+)", cells[4]) if name in known}
        if times:
            results.append(Result(operation, case, times, float(cells[2]) if cells[2] else None))
    if not results:
        raise ValueError("the text holds no row of the table that `float8 check --speed` prints")
    return device, results
