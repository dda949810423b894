"""What kernels may ask about a device."""

import functools
from typing import NamedTuple

import torch


class Device(NamedTuple):
    """Tests fake one to reach other machines' refusals."""

    handle: torch.device
    capability: int = 0  # 90 for sm90, and 0 for anything but an NVIDIA GPU
    multiprocessors: int = 0


@functools.cache
def describe(device: torch.device) -> Device:
    if device.type != "cuda" or torch.version.hip:
        return Device(device)
    properties = torch.cuda.get_device_properties(device)
    return Device(device, 10 * properties.major + properties.minor, properties.multi_processor_count)
