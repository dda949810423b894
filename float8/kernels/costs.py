"""The one cost model of GPU kernels, in bytes and cycles. benchmarks/costs.py fits its constants and judges it."""

from typing import NamedTuple

from float8.kernels.runtime.device import Device

_SUSTAINED_SHARE = 0.9  # of the memory's specified bandwidth
UNOVERLAPPED = 2  # a launch counts this often if it cannot start early, as beside a kernel that fills the GPU
_SCHEDULERS = 4  # a multiprocessor has so many, and a warp issues on only one of them


class Costs(NamedTuple):
    """Cycles of one multiprocessor, as measured on an H200."""

    l2_byte: float = 0.0102  # to receive a byte from L2
    copied_byte: float = 0.0161  # the same, where threads copy it and TMA does not
    widening: float = 0.0412  # to widen a weight from fp8 to 16 bits in registers
    narrowing: float = 0.0234  # to narrow one to 16 bits, once the tensor cores have widened it to float32
    scaling: float = 0.0141  # to apply a scale to a weight
    promoting: float = 0.0158  # to add a step's sum to its float32 total
    loading_a_scale: float = 0.0341  # what that takes besides, if each sum has a scale of its own
    reducing: float = 0.173  # to pass on a partial sum, where k is split
    step_latency: float = 209  # of barriers and of the first instructions, which other blocks can hide
    stalled_share: float = 0.572  # the part of its own instructions' time for which a warp can start no others
    tile_latency: float = 2960  # to fill the pipeline, and to store the results
    cluster_latency: float = 1790  # for the blocks of a cluster to meet
    group_search: float = 3450  # to read the experts' offsets, before which no load can start
    launch: float = 2360  # of a small kernel between two others


COSTS = Costs()


class Work(NamedTuple):
    """What a kernel asks of the memory, and of the busiest multiprocessor."""

    memory_bytes: float
    tiles: float  # that this multiprocessor's blocks take
    waves: float  # the turns in which they do so, since several are resident at once
    steps: float  # along k, in each tile
    warps: float  # that multiply, in each block
    # In each step of a tile:
    tensor_cycles: float
    l2_bytes: float = 0
    copied_bytes: float = 0
    widened: float = 0
    narrowed: float = 0
    scaled: float = 0
    promoted: float = 0
    loaded_scales: float = 0
    # In each tile:
    reduced: float = 0
    # In all:
    cluster_meetings: float = 0
    group_searches: float = 0
    small_launches: float = 0  # kernels beside this one that only stream through the memory
    small_launch_bytes: float = 0


def microseconds(work: Work, device: Device, costs: Costs = COSTS) -> float:
    """Estimates a kernel's time. The fields of `work` may be arrays, which is how the constants are fitted."""
    converting = work.widened * costs.widening + work.narrowed * costs.narrowing + work.scaled * costs.scaling
    arithmetic = converting + work.promoted * costs.promoting + work.loaded_scales * costs.loading_a_scale
    loading = work.l2_bytes * costs.l2_byte + work.copied_bytes * costs.copied_byte
    throughput = _overlapped(work.tensor_cycles, arithmetic, loading)
    latency = costs.step_latency + costs.stalled_share * (work.tensor_cycles + arithmetic) * _SCHEDULERS / work.warps
    cycles = work.steps * _overlapped(work.tiles * throughput, work.waves * latency)
    cycles += work.waves * costs.tile_latency + work.tiles * work.reduced * costs.reducing
    cycles += work.cluster_meetings * costs.cluster_latency + work.group_searches * costs.group_search
    # Deep pipelines overlap the memory's work better than a multiprocessor's units overlap each other's.
    own = _overlapped(cycles / device.megahertz, streaming(device, work.memory_bytes, launches=0), norm=4)
    return own + streaming(device, work.small_launch_bytes, work.small_launches, costs)


def streaming(device: Device, size: float, launches: float = 1, costs: Costs = COSTS) -> float:
    """Returns the microseconds of small kernels that only read and write this many bytes in all."""
    return launches * costs.launch / device.megahertz + size / (_SUSTAINED_SHARE * device.bandwidth)


def _overlapped(*times: float, norm: int = 2) -> float:
    """Returns the time of work that overlaps imperfectly.

    A norm of 1 would give the sum, and an infinite one the maximum.
    """
    return sum([time**norm for time in times]) ** (1 / norm)
