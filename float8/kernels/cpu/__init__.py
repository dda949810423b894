"""The CPU's entries of the kernel tables: a set for each instruction set, the widest first."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from float8.kernels.cpu import casts, products
from float8.kernels.cpu.compiler import AVX512, INSTRUCTION_SETS, InstructionSet, Sources
from float8.kernels.cpu.runtime import Kernel
from float8.kernels.entry import Entry, ProductEntry


class Entries(NamedTuple):
    products: list[ProductEntry]
    quantize: Entry
    dequantize: Entry
    stochastic_round: Entry


def entries(instructions: InstructionSet, sources: Sources | None = None) -> Entries:
    """New entries, which build their kernels from `sources`, or else from `compiler.read_sources()`."""
    kernels = products.Kernels(*(Kernel(name, instructions, sources) for name in products.Kernels._fields))

    def entry(job: str, code: object, refusal: Callable, run: Callable) -> Entry:
        return Entry(f"cpu_{instructions.name}_{job}", partial(refusal, code), partial(run, code))

    plan_bf16 = partial(products.plan_matmul, dtype=torch.bfloat16)
    return Entries(
        [
            entry("decode", kernels, products.decode_refusal, products.plan_decode),
            *(
                [entry("bf16_matmul", kernels, products.bf16_matmul_refusal, plan_bf16)]
                if instructions == AVX512
                else []
            ),
            entry("matmul", kernels, products.matmul_refusal, products.plan_matmul),
        ],
        entry("quantize", kernels.quantize, casts.quantize_refusal, casts.quantize),
        entry("dequantize", kernels.dequantize, casts.dequantize_refusal, casts.dequantize),
        entry("stochastic_round", kernels.stochastic_round, casts.stochastic_round_refusal, casts.stochastic_round),
    )


ENTRIES = {instructions: entries(instructions) for instructions in INSTRUCTION_SETS}

PRODUCTS: list[ProductEntry] = [entry for each in ENTRIES.values() for entry in each.products]
QUANTIZE: list[Entry] = [each.quantize for each in ENTRIES.values()]
DEQUANTIZE: list[Entry] = [each.dequantize for each in ENTRIES.values()]
STOCHASTIC_ROUND: list[Entry] = [each.stochastic_round for each in ENTRIES.values()]
