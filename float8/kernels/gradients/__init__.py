"""The casts and transposes of the backward pass. products.py hands their results to `MATMUL`."""

import functools
from collections.abc import Callable

from float8.kernels import casts
from float8.kernels.gradients.cuda import quantize_columns, quantize_scaled_rows, transpose
from float8.kernels.kernel import Kernel, torch_kernel
from float8.kernels.registry import Operation
from float8.reference import gradients


def _cast(name: str, definition: Callable, *faster: Kernel) -> Operation:
    return Operation(name, [*faster, torch_kernel(f"reference_{name}", definition)], f"{__name__}.contract")


TRANSPOSE = _cast("transpose", gradients.transpose, transpose.KERNEL)
QUANTIZE_SCALED_ROWS = _cast(
    "quantize_scaled_rows",
    functools.partial(gradients.quantize_scaled_rows, quantizer=casts.quantize),
    quantize_scaled_rows.KERNEL,
)
QUANTIZE_COLUMNS = _cast(
    "quantize_columns", functools.partial(gradients.quantize_columns, quantizer=casts.quantize), quantize_columns.KERNEL
)
