"""The resources gate. It reads the compiler's report on a launch, and so needs no GPU."""

import re

import torch

from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.cuda.launch import PlannedLaunch
from float8.kernels.runtime.device import Device

TARGETS = [
    Device(torch.device("cuda", 0), capability, multiprocessors)
    for capability, multiprocessors in ((80, 108), (89, 128), (90, 132), (100, 148), (120, 170))
]
_REGISTERS_PER_MULTIPROCESSOR = 2**16


def faults(launch: PlannedLaunch, device: Device, instruction: str = "") -> list[str]:
    _, log, ptx = built = launch.build()
    resident = int(dict(launch.variant.macros).get("RESIDENT", 1))
    found = re.findall(r"Potential Performance Loss.*", log)  # as when WGMMAs cannot overlap

    if spilled := _largest(r"(\d+) bytes spill stores", log):
        found.append(f"spills {spilled} bytes")
    registers = -(-_largest(r"Used (\d+) registers", log) // 8) * 8  # they are handed out in eights
    if registers * launch.threads * resident > _REGISTERS_PER_MULTIPROCESSOR:
        found.append(f"{resident} x {launch.threads} threads with {registers} registers do not fit a multiprocessor")
    if launch.threads != (compiled_for := _largest(r"\.maxntid (\d+)", ptx)):
        found.append(f"is launched with {launch.threads} threads, but compiled for {compiled_for}")
    shared_bytes = launch.shared_bytes + built.static_shared_bytes
    if shared_bytes > (room := compiler.shared_bytes_per_block(device, resident)):
        found.append(f"needs {shared_bytes} bytes of shared memory, and has {room}")
    if not re.search(instruction, ptx):
        found.append("lacks its matrix instruction")
    return found


def _largest(pattern: str, report: str) -> int:
    if not (numbers := re.findall(pattern, report)):
        raise ValueError(f"the compiler's report has nothing like {pattern!r}")
    return max(map(int, numbers))
