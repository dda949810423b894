"""Loads compiled kernels and calls them. Each is built the first time that a job might take it."""

import ctypes
import functools
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from float8 import _torch
from float8.kernels.kernel import Fault
from float8.kernels.runtime.arguments import Struct
from float8.kernels.runtime.cache import cache_folder
from float8.kernels.runtime.cpu import compiler
from float8.kernels.runtime.cpu.compiler import BuildError, CompileError, InstructionSet, Sources

_OUT_OF_MEMORY = 1
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # Linux's numbers on x86-64


@functools.cache
def struct_of(file: str, name: str = "Arguments") -> Struct:
    return Struct(name, [compiler.read_sources()[each] for each in (file, "scales.h")])


@functools.cache
def dtype_codes() -> dict[torch.dtype, int]:
    (names,) = re.findall(r"enum DType : i64 { (.*) }", compiler.read_sources()["formats.h"])
    return {getattr(torch, name): code for code, name in enumerate(names.split(", "))}


class Function:
    """The function `run` of `name.cpp`. Call it with the bytes of its struct of arguments."""

    def __init__(self, name: str, instructions: InstructionSet, sources: Sources | None) -> None:
        self.name = name
        self.instructions = instructions
        self._sources = sources
        self._function: Any = None
        self._failure: str | None = None
        self._is_fault = False

    def refusal(self, device: torch.device, dense: torch.dtype) -> str | None:
        """Why this kernel cannot take such tensors. It builds nothing."""
        if device.type != "cpu":
            return "needs tensors on the CPU"
        if reason := self.processor_refusal():
            return reason
        return None if dense in dtype_codes() else f"does not take {dense}"

    def processor_refusal(self) -> str | None:
        return processor_refusal(self.instructions) or extension_refusal(self.name)

    def build_refusal(self) -> str | None:
        """Builds the kernel, or says why that fails. Either happens once."""
        if self._function is None and self._failure is None:
            try:
                sources = self._sources or compiler.read_sources()
                self._function = _load(compiler.library(self.name, self.instructions, sources))
            except BuildError as error:
                self._failure, self._is_fault = str(error), isinstance(error, CompileError)
            except OSError as error:
                self._failure = f"cannot be built or loaded ({error})"
        return self._failure and (Fault if self._is_fault else str)(self._failure.partition("\n")[0])

    def __call__(self, arguments: bytes) -> None:
        if self._function is None and (reason := self.processor_refusal() or self.build_refusal()):
            raise BuildError(f"float8: the {self.instructions.name} kernel {self.name}: {self._failure or reason}")
        status = self._function(_pool(), arguments)
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"float8: the kernel {self.name} cannot allocate its scratch memory")
        if status:
            raise RuntimeError(f"float8: torch cannot run the threads of the kernel {self.name}")


@functools.cache
def processor_refusal(instructions: InstructionSet) -> str | None:
    capability = torch.backends.cpu.get_cpu_capability()
    if instructions.capabilities and capability not in instructions.capabilities:
        return f"needs {instructions.name.upper()}, and torch runs this processor as {capability}"
    return None


def extension_refusal(name: str) -> str | None:
    """Why the processor cannot run the instructions that `name.cpp` uses beyond its instruction set."""
    if name in ("bf16_gemm", "amx_gemm") and not torch.cpu.get_capabilities().get("avx512_bf16"):
        return "needs a processor with AVX512-BF16"
    if name != "amx_gemm":
        return None
    if not torch.cpu.get_capabilities().get("amx_bf16"):
        return "needs a processor with AMX"
    return None if _may_use_amx() else "needs AMX, which the system does not let this process use"


@functools.cache
def _may_use_amx() -> bool:
    """A process has to ask Linux for the tile registers, as torch does before its own bfloat16 products."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*request) == 0


@functools.cache
def _pool() -> Any:
    """The struct Pool of parallel.h."""
    parallel_for = getattr(
        ctypes.CDLL(_torch.EXTENSION_PATH), "torch_parallel_for", None
    )  # of torch's stable C interface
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
