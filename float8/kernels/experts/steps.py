"""The operations around a mixture's two products, which `float8.reference.routing` defines."""

from collections.abc import Callable

import torch
from torch import Tensor

from float8.kernels import casts
from float8.kernels.experts.cuda import steps as cuda
from float8.kernels.experts.problems import Activate
from float8.kernels.kernel import Kernel, torch_kernel
from float8.kernels.registry import Operation
from float8.recipe import Block
from float8.reference import routing


def _activate_then_quantize(
    x: Tensor, activation: routing.Activation, block: Block, dtype: torch.dtype, cap: float
) -> tuple[Tensor, Tensor]:
    return casts.quantize(ACTIVATE(Activate(x, activation)), block, dtype, 0.0, cap)


def _step(name: str, definition: Callable, kernel: Kernel) -> Operation:
    return Operation(name, [kernel, torch_kernel(f"reference_{name}", definition)], f"{__package__}.contract.steps")


SORT_BY_EXPERT = _step("sort_by_expert", routing.sort_by_expert, cuda.SORT_BY_EXPERT)
SCATTER_ROWS = _step("scatter_rows", routing.scatter_rows, cuda.SCATTER_ROWS)
ACTIVATE = _step("activate", routing.activate, cuda.ACTIVATE)
ACTIVATE_QUANTIZE = _step("activate_quantize", _activate_then_quantize, cuda.ACTIVATE_QUANTIZE)
WEIGHTED_SUM = _step("weighted_sum", routing.weighted_sum, cuda.WEIGHTED_SUM)
