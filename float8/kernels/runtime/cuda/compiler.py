"""Compiles a kernel's source for one GPU architecture with NVRTC, which needs no GPU."""

import functools
import json
import re
import sys
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

from float8.kernels.kernel import Fault
from float8.kernels.runtime.arguments import Struct
from float8.kernels.runtime.cache import cached_binary
from float8.kernels.runtime.device import Device

OLDEST_CAPABILITY = 80
# The names of the structs in formats.cuh.
CUDA_TYPES = {
    torch.bfloat16: "BF16",
    torch.float16: "FP16",
    torch.float32: "FP32",
    torch.float8_e4m3fn: "E4M3",
    torch.float8_e5m2: "E5M2",
    torch.float8_e4m3fnuz: "E4M3FNUZ",
}
_SHARED_KILOBYTES = {80: 164, 87: 164, 90: 228, 100: 228, 103: 228}  # all others have at least 100
_SOURCES = Path(__file__).parents[2]


class Variant(NamedTuple):
    """The kernel `name` in `name.cu`, with values for the macros that the file leaves open."""

    name: str
    macros: tuple[tuple[str, str], ...]
    edited_files: tuple[tuple[str, str], ...] = ()  # names, and the texts to compile in place of the package's

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{macro}={value}' for macro, value in self.macros)})"


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # it reports registers, shared memory and spills
    ptx: str

    @property
    def static_shared_bytes(self) -> int:
        return max(map(int, re.findall(r"(\d+) bytes smem", self.log)), default=0)


def variant(name: str, **macros: int | str | torch.dtype) -> Variant:
    def spell(value: int | str | torch.dtype) -> str:
        if isinstance(value, torch.dtype):
            return CUDA_TYPES[value]
        return value if isinstance(value, str) else str(int(value))

    return Variant(name, tuple((macro, spell(value)) for macro, value in sorted(macros.items())))


def checked(result: tuple[Any, ...]) -> Any:
    """Unpacks the (status, value) that every call of cuda-bindings returns."""
    status, *values = result
    if status:
        raise RuntimeError(f"float8: a CUDA call failed with {status.name}")
    return values[0] if len(values) == 1 else values


@functools.cache
def nvrtc_refusal(capability: int) -> str | None:
    try:
        from cuda.bindings import nvrtc

        supported = checked(nvrtc.nvrtcGetSupportedArchs())
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        return f"NVRTC does not load ({reason}); install the package's 'cuda' extra beside a CUDA build of torch"
    return None if capability in supported else Fault(f"this NVRTC cannot compile for sm{capability}")


def refusal(device: Device, *dtypes: torch.dtype) -> str | None:
    """Returns why none of the package's CUDA kernels can run on the device with these dtypes."""
    if not device.capability or device.handle.type != "cuda":
        return "needs an NVIDIA GPU"
    if device.capability < OLDEST_CAPABILITY:
        return f"needs sm{OLDEST_CAPABILITY} or newer, and this GPU is sm{device.capability}"
    for dtype in dtypes:
        if dtype not in CUDA_TYPES:
            return f"does not take {dtype}"
    return nvrtc_refusal(device.capability)


def shared_bytes_per_block(device: Device, resident: int) -> int:
    """Returns a block's share of a multiprocessor that holds `resident` of them.

    The system keeps 1 KB for each, and hands memory out in units of 128 bytes.
    """
    return _SHARED_KILOBYTES.get(device.capability, 100) * 1024 // resident // 128 * 128 - 1024


@functools.cache
def read_sources() -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in sorted(_SOURCES.rglob("*.cu*"))}


@functools.cache
def struct_of(file: str, name: str = "Arguments") -> Struct:
    return Struct(name, list(_with_includes(file, read_sources()).values()))


def _with_includes(file: str, sources: dict[str, str]) -> dict[str, str]:
    texts = {file: sources[file]}
    for header in re.findall(r'^#include "(.+)"', sources[file], re.MULTILINE):
        texts |= _with_includes(header, sources)
    return texts


def _compile(kernel: Variant, capability: int, sources: dict[str, str]) -> Compiled:
    from cuda.bindings import nvrtc

    file_name = f"{kernel.name}.cu"
    headers = {name.encode(): text.encode() for name, text in sources.items() if name.endswith(".cuh")}
    source = sources[file_name].encode()
    program = checked(
        nvrtc.nvrtcCreateProgram(source, file_name.encode(), len(headers), [*headers.values()], [*headers])
    )
    try:
        options = [option.encode() for option in _options(kernel, capability)]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read_output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if failed:
            raise RuntimeError(f"float8: NVRTC cannot compile {kernel} for sm{capability}:\n{log}")
        ptx = _read_output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode().rstrip("\0")
        return Compiled(_read_output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log, ptx)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compiled(kernel: Variant, capability: int) -> Compiled:
    from cuda.bindings import nvrtc

    def build() -> bytes:
        cubin, *reports = _compile(kernel, capability, sources)
        return zlib.compress(json.dumps(reports).encode() + b"\0" + cubin, 1)

    sources = _with_includes(f"{kernel.name}.cu", read_sources() | dict(kernel.edited_files))
    inputs = repr((checked(nvrtc.nvrtcVersion()), _options(kernel, capability), sources))
    reports, _, cubin = zlib.decompress(cached_binary(kernel.name, inputs, build)).partition(b"\0")
    return Compiled(cubin, *json.loads(reports))


def _options(kernel: Variant, capability: int) -> list[str]:
    # WGMMA is only in sm_90a, and the block-scaled mma.sync in sm_120a and sm_121a. sm_120f would need NVRTC 12.9.
    suffix = "a" if capability == 90 or capability // 10 == 12 else ""
    return [
        f"--gpu-architecture=sm_{capability}{suffix}",
        "--std=c++17",
        "--device-as-default-execution-space",
        "--fmad=false",  # the source says where it fuses, so that it rounds as the reference does
        "--ptxas-options=--verbose",
        *(["--modify-stack-limit=false"] if sys.platform == "linux" else []),  # or it raises the whole process's
        *(f"-D{macro}={value}" for macro, value in kernel.macros),
    ]


def _read_output(program: Any, get_size: Any, get_output: Any) -> bytes:
    output = bytes(bytearray(checked(get_size(program))))
    checked(get_output(program, output))
    return output
