"""Every result of the package, defined in plain torch for any device. Kernels only make these faster."""

from float8.reference.casts import (
    SMALLEST_SCALE,
    Rounding,
    block_amax,
    block_indices,
    decode,
    dequantize,
    dequantize_rows,
    encode,
    grown_scale,
    quantize,
    refitted_scale,
    round_nearest,
    row_chunks,
    scale_for,
    scales_of_rows,
)
from float8.reference.lora import Adapter, add_adapters, merge_lora
from float8.reference.products import linear, quantize_activations
