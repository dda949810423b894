"""The CPU's kernels: a set for each instruction set, the widest first."""

from functools import partial
from typing import NamedTuple

from float8.kernels.casts import cpu as casts
from float8.kernels.gemm import cpu as products
from float8.kernels.kernel import Kernel, MatmulKernel
from float8.kernels.runtime.cpu.compiler import INSTRUCTION_SETS, InstructionSet, Sources
from float8.kernels.runtime.cpu.loading import Function


class Kernels(NamedTuple):
    matmuls: list[MatmulKernel]
    quantize: Kernel
    dequantize: Kernel
    stochastic_round: Kernel


def kernels(instructions: InstructionSet, sources: Sources | None = None) -> Kernels:
    """New kernels, which are built from `sources`, or else from `compiler.read_sources()`."""
    functions = products.Functions(*(Function(name, instructions, sources) for name in products.Functions._fields))
    by_job = {
        job: Kernel(f"cpu_{instructions.name}_{job}", *(partial(each, getattr(functions, job)) for each in parts))
        for job, parts in casts.JOBS.items()
    }
    return Kernels(products.kernels(functions), **by_job)


KERNELS = {instructions: kernels(instructions) for instructions in INSTRUCTION_SETS}
MATMULS = [kernel for each in KERNELS.values() for kernel in each.matmuls]
CASTS: dict[str, list[Kernel]] = {job: [getattr(each, job) for each in KERNELS.values()] for job in casts.JOBS}
