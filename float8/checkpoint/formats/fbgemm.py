"""`quant_method: "fbgemm_fp8"`: a scale for each row, and capped activations."""

import dataclasses

from float8.checkpoint.formats import scales
from float8.checkpoint.formats.scale_keys import Parts, Stored, pair
from float8.checkpoint.lazy_tensors import Entry, swapped
from float8.model.metadata import blame, get


def read(stored: Stored) -> dict[str, Entry]:
    with blame(stored.config_file):
        cap = get(stored.quantization, "activation_scale_ub", int | float, 1200.0)

    def build(parts: Parts) -> Entry:
        if len(parts.data.shape) != 3:
            return parts.weight(scales.ROW, "auto", cap)
        # Llama 4's experts are [E, in, out]. Their scales are [E, 1, out] or [E, out, 1].
        scale = parts.required_scale()
        if scale.shape[1:2] == (1,):
            scale = scales.flipped(scale)
        return transposed(parts._replace(data=scales.flipped(parts.data), scale=scale).weight(scales.ROW, "auto", cap))

    return pair(stored, build)


def transposed(entry: Entry) -> Entry:
    return dataclasses.replace(entry.then(lambda w: w.mT), shape=swapped(entry.shape), transposed=True)
