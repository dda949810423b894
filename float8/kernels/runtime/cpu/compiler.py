"""Compiles a kernel's source for one instruction set with the system's C++ compiler."""

import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from float8.kernels.runtime.cache import cached_binary

# Texts by file name.
Sources = Mapping[str, str]


class InstructionSet(NamedTuple):
    name: str
    options: tuple[str, ...]
    capabilities: tuple[str, ...] = ()  # the answers of torch's get_cpu_capability() that allow it; none for any


AVX512 = InstructionSet(
    "avx512",
    ("-DAVX512", "-DVECTOR_BYTES=64", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"),
    ("AVX512",),
)
AVX2 = InstructionSet("avx2", ("-DAVX2", "-DVECTOR_BYTES=32", "-mavx2", "-mfma", "-mf16c"), ("AVX512", "AVX2"))
PORTABLE = InstructionSet("portable", ("-DVECTOR_BYTES=16",))
INSTRUCTION_SETS = AVX512, AVX2, PORTABLE

_OPTIONS = (
    *("-std=c++17", "-O3", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"),
    "-fno-fast-math",  # some compilers start from it
    "-ffp-contract=fast",  # only the matrix products add to what they multiply, and they may fuse the two
)
_USUAL_COMPILERS = "c++", "g++", "clang++"


class BuildError(RuntimeError):
    """A kernel cannot be had on this machine. The first line says why, and a compiler's log may follow."""


class CompileError(BuildError):
    """The machine has a compiler, and it fails on a kernel."""


class Compiler(NamedTuple):
    command: tuple[str, ...]
    version: str


@functools.cache
def read_sources() -> dict[str, str]:
    paths = sorted(path for path in Path(__file__).parents[2].rglob("*") if path.suffix in (".cpp", ".h"))
    return {path.name: path.read_text("utf-8") for path in paths}


@functools.cache
def find_compiler() -> Compiler:
    if os.name != "posix" or sys.byteorder != "little":
        raise BuildError("needs Linux or macOS, on a little-endian processor")
    if chosen := os.environ.get("CXX", "").strip():
        try:
            command = shlex.split(chosen)
        except ValueError:
            command = [chosen]
        if not shutil.which(command[0]):
            raise BuildError(f"needs a C++ compiler, and CXX names {command[0]!r}, which was not found")
    elif found := next(filter(None, map(shutil.which, _USUAL_COMPILERS)), None):
        command = [found]
    else:
        raise BuildError("needs a C++ compiler: install g++ or clang++, or name one in CXX")
    if sys.platform == "darwin" and command[0].startswith("/usr/bin/"):
        # Every Mac has these. Without the developer tools behind them, they open a dialog.
        _run(["/usr/bin/xcode-select", "--print-path"], "needs a C++ compiler, which `xcode-select --install` brings")
    return Compiler(tuple(command), _run([*command, "--version"], f"{command[0]} does not run"))


def compile_library(name: str, instructions: InstructionSet, sources: Sources) -> bytes:
    """Returns the shared library that `name.cpp` makes."""
    command = find_compiler().command
    with tempfile.TemporaryDirectory() as folder:
        for file_name, text in sources.items():
            Path(folder, file_name).write_text(text, "utf-8")
        source, output = Path(folder, f"{name}.cpp"), Path(folder, f"{name}.so")
        _run(
            [*command, *_options(instructions), str(source), "-o", str(output)],
            f"{command[0]} fails on {source.name}",
            CompileError,
        )
        return output.read_bytes()


def library(name: str, instructions: InstructionSet, sources: Sources) -> bytes:
    system = sys.platform, platform.machine(), platform.libc_ver()  # machines may share a home folder
    inputs = repr((system, find_compiler(), _options(instructions), name, sources))
    return cached_binary(f"{name}-{instructions.name}", inputs, lambda: compile_library(name, instructions, sources))


def _options(instructions: InstructionSet) -> list[str]:
    # Under Rosetta, the compiler's own default is not the architecture of this process.
    architecture = ("-arch", platform.machine()) if sys.platform == "darwin" else ()
    return [*_OPTIONS, *architecture, *instructions.options]


def _run(command: list[str], failure: str, error_type: type[BuildError] = BuildError) -> str:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode:
        lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise error_type(f"{failure} ({cause.rpartition('error: ')[2]})\n{result.stderr}")
    return result.stdout
