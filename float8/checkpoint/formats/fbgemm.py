"""`quant_method: "fbgemm_fp8"`: a scale for each row, and capped activations."""

from float8.checkpoint.formats import scales
from float8.checkpoint.formats.base import Format, RawCheckpoint
from float8.checkpoint.formats.scale_keys import Parts, pair
from float8.checkpoint.lazy_tensors import Entry
from float8.model.metadata import blame, get


def _read(raw: RawCheckpoint) -> dict[str, Entry]:
    with blame(raw.config.file):
        cap = get(raw.config.quantization, "activation_scale_ub", int | float, 1200.0)

    def build(parts: Parts) -> Entry:
        if len(parts.data.shape) != 3:
            return parts.weight(scales.ROW, "auto", cap)
        # Llama 4's experts are [E, in, out]. Their scales are [E, 1, out] or [E, out, 1].
        scale = parts.required_scale()
        if scale.shape[1:2] == (1,):
            scale = scales.flipped(scale)
        entry = parts._replace(data=scales.flipped(parts.data), scale=scale).weight(scales.ROW, "auto", cap)
        return entry.then(lambda w: w.mT, shape=parts.data.shape, transposed=True)

    return pair(raw, build)


FORMAT = Format("fbgemm_fp8", _read)
