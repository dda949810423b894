"""What kernels may ask about a device."""

import functools
from typing import NamedTuple

import torch


class Rates(NamedTuple):
    """The multiply-adds that a multiprocessor sustains in each cycle, with sums in float32."""

    mma: float  # mma.sync in 16 bits
    fp8_mma: float
    library: float  # cuBLAS or CUTLASS, with the GPU's best instruction
    fp8_library: float
    row_wise_library: float  # torch's product with a scale for each row, which is CUTLASS's on all but a Hopper


# Hopper's are measured. The others follow from NVIDIA's specifications, of which libraries reach about nine tenths.
_RATES = {
    80: Rates(1024, 0, 900, 0, 0),
    90: Rates(1200, 775, 1490, 2400, 2400),
    100: Rates(1024, 1024, 2600, 4800, 4800),
}
_WORKSTATION, _GEFORCE = Rates(512, 1024, 460, 920, 920), Rates(256, 512, 240, 480, 480)
# Its block-scaled instruction escapes the GeForce's half rate. torch's row-wise product does not use that one.
_GEFORCE_50 = Rates(256, 1024, 240, 800, 480)
# A GPU that shares the processor's memory may report no clocks. These are Jetson Thor's.
_JETSON_MEGAHERTZ, _JETSON_BANDWIDTH = 1050, 0.273e6


class Device(NamedTuple):
    """Tests fake one to reach other machines' refusals. The default clock and bandwidth are an H200's."""

    handle: torch.device
    capability: int = 0  # 90 for sm90, and 0 for anything but an NVIDIA GPU
    multiprocessors: int = 0
    megahertz: float = 1980
    bandwidth: float = 4.8e6  # of its memory, in bytes for each microsecond
    is_geforce: bool = False
    edited_files: tuple[tuple[str, str], ...] = ()  # names, and texts to compile for it in place of the package's
    runs_ptx: bool = False  # the handle is a newer GPU, whose driver translates the code of the card described here
    fitted_rates: Rates | None = None  # in place of those of its kind

    def __str__(self) -> str:
        return str(self.handle)

    @property
    def rates(self) -> Rates:
        if self.fitted_rates:
            return self.fitted_rates
        generation = self.capability // 10
        if self.is_geforce:
            return _GEFORCE_50 if generation == 12 else _GEFORCE
        return _RATES.get(100 if generation == 10 else self.capability, _WORKSTATION)


@functools.cache
def describe(device: torch.device) -> Device:
    if device.type != "cuda" or torch.version.hip:
        return Device(device)
    gpu = torch.cuda.get_device_properties(device)
    bandwidth = 2 * gpu.memory_clock_rate / 1000 * gpu.memory_bus_width / 8  # two transfers in each cycle
    return Device(
        device,
        capability=10 * gpu.major + gpu.minor,
        multiprocessors=gpu.multi_processor_count,
        megahertz=gpu.clock_rate / 1000 or _JETSON_MEGAHERTZ,
        bandwidth=bandwidth or _JETSON_BANDWIDTH,
        is_geforce="GeForce" in gpu.name,
    )


def is_capturing(device: torch.device) -> bool:
    """Tells whether a CUDA graph is being captured, during which nothing can wait for a result."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
