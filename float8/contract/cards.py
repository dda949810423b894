"""Older cards, whose code and routes a newer GPU can check in their place."""

from typing import NamedTuple

from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.device import Device


class Card(NamedTuple):
    """Beside its name, it has the fields of a Device by these names."""

    name: str
    capability: int
    multiprocessors: int
    megahertz: float
    bandwidth: float
    is_geforce: bool


CARDS = {
    "sm80": Card("A100", 80, 108, 1410, 2.04e6, is_geforce=False),
    "sm86": Card("RTX 3090", 86, 82, 1695, 0.94e6, is_geforce=True),
    "sm89": Card("RTX 4090", 89, 128, 2520, 1.01e6, is_geforce=True),
}


def played_by(gpu: Device, card: Card) -> Device:
    """Returns the card as a device whose tensors and launches are the GPU's."""
    device = Device(gpu.handle, *card[1:], runs_ptx=True)
    if gpu.capability < card.capability:
        found = f"sm{gpu.capability}" if gpu.capability else "none"
        raise ValueError(f"code for sm{card.capability} needs an NVIDIA GPU at least as new, and {gpu} is {found}")
    needed, available = (compiler.shared_bytes_per_block(each, resident=1) // 1024 for each in (device, gpu))
    if available < needed:
        raise ValueError(f"a block has {needed} KB of shared memory on sm{card.capability}, and {available} on {gpu}")
    return device
