"""Loads compiled kernels and calls them. Each is built the first time that a problem might take it."""

import ctypes
import functools
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from float8._compat import _torch
from float8.kernels.kernel import Fault, bounded
from float8.kernels.runtime import dry_run
from float8.kernels.runtime.arguments import Struct
from float8.kernels.runtime.cache import cache_folder
from float8.kernels.runtime.cpu import compiler
from float8.kernels.runtime.cpu.compiler import BuildError, CompileError, InstructionSet
from float8.kernels.runtime.device import Device
from float8.recipe import Block

_OUT_OF_MEMORY = 1
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # Linux's numbers on x86-64


@functools.cache
def struct_of(file: str, name: str = "Arguments") -> Struct:
    return Struct(name, [compiler.read_sources()[each] for each in (file, "scales.h")])


@functools.cache
def dtype_codes() -> dict[torch.dtype, int]:
    (names,) = re.findall(r"enum DType : i64 { (.*) }", compiler.read_sources()["formats.h"])
    return {getattr(torch, name): code for code, name in enumerate(names.split(", "))}


def grid_packer(strides: Sequence[int], block: Block, shape: Sequence[int]) -> Callable[..., bytes]:
    """Packs the Grid of scales.h, given the address of its `scales`."""
    rows, columns = bounded(block, shape)
    layout = {"row_stride": strides[0], "column_stride": strides[1], "block_rows": rows, "block_columns": columns}
    return struct_of("scales.h", "Grid").packer(**layout)


class Library(NamedTuple):
    """The file `name.cpp`, compiled for one instruction set. Its function `run` takes one struct."""

    name: str
    instructions: InstructionSet
    edited_files: tuple[tuple[str, str], ...] = ()

    def refusal(self, device: Device, dense: torch.dtype) -> str | None:
        """Returns why this kernel cannot take such tensors. It builds nothing."""
        if device.handle.type != "cpu":
            return "needs tensors on the CPU"
        reason = processor_refusal(self.instructions) or extension_refusal(self.name)
        return reason or (None if dense in dtype_codes() else f"does not take {dense}")

    def build(self) -> bytes:
        return compiler.library(self.name, self.instructions, compiler.read_sources() | dict(self.edited_files))

    def build_refusal(self, device: Device) -> str | None:
        """Builds the kernel, or says why that fails. Either happens once."""
        result = function_or_error(self._replace(edited_files=device.edited_files))
        if not isinstance(result, BuildError):
            return None
        return (Fault if isinstance(result, CompileError) else str)(str(result).partition("\n")[0])

    def load(self, device: Device) -> Callable[[bytes], None]:
        if not dry_run.note(library := self._replace(edited_files=device.edited_files)):
            loaded: Any = self.refusal(device, torch.float32) or function_or_error(library)
            if not callable(loaded):
                raise BuildError(f"float8: the {self.instructions.name} kernel {self.name}: {loaded}")

        def run(arguments: bytes) -> None:
            status = loaded(_pool(), arguments)
            if status == _OUT_OF_MEMORY:
                raise MemoryError(f"float8: the kernel {self.name} cannot allocate its scratch memory")
            if status:
                raise RuntimeError(f"float8: torch cannot run the threads of the kernel {self.name}")

        return run


@functools.cache
def function_or_error(library: Library) -> Any:
    try:
        return _load(library.build())
    except BuildError as error:
        return error
    except OSError as error:
        return BuildError(f"cannot be built or loaded ({error})")


@functools.cache
def processor_refusal(instructions: InstructionSet) -> str | None:
    capability = torch.backends.cpu.get_cpu_capability()
    if instructions.capabilities and capability not in instructions.capabilities:
        return f"needs {instructions.name.upper()}, and torch runs this processor as {capability}"
    return None


def extension_refusal(name: str) -> str | None:
    """Returns why the processor cannot run the instructions that `name.cpp` uses beyond its instruction set."""
    if name in ("bf16_gemm", "amx_gemm") and not torch.cpu.get_capabilities().get("avx512_bf16"):
        return "needs a processor with AVX512-BF16"
    if name != "amx_gemm":
        return None
    if not torch.cpu.get_capabilities().get("amx_bf16"):
        return "needs a processor with AMX"
    return None if _may_use_amx() else "needs AMX, which the system does not let this process use"


@functools.cache
def _may_use_amx() -> bool:
    """Asks Linux for the tile registers, as torch does before its own bfloat16 products."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*request) == 0


@functools.cache
def _pool() -> Any:
    """Returns the struct Pool of parallel.h."""
    # It is part of torch's stable C interface.
    parallel_for = getattr(ctypes.CDLL(_torch.EXTENSION_PATH), "torch_parallel_for", None)
    if parallel_for is None:
        raise BuildError("needs torch_parallel_for, which this build of torch does not export")
    return (ctypes.c_int64 * 2)(ctypes.cast(parallel_for, ctypes.c_void_p).value or 0, 0)


def _load(library: bytes) -> Any:
    _pool()
    try:
        return _load_from(None, library)
    except OSError:  # some systems forbid code in the temporary folder
        return _load_from(cache_folder(), library)


def _load_from(parent: Path | None, library: bytes) -> Any:
    # A private copy: a mapped file that someone rewrites or truncates takes the process down with it.
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
        path = Path(folder, "float8_kernel.so")
        path.write_bytes(library)
        return ctypes.CDLL(str(path)).run
