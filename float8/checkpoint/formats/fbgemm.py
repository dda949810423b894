"""`quant_method: "fbgemm_fp8"`: a scale for each row, and capped activations."""

from float8.checkpoint.formats import scales
from float8.checkpoint.formats.base import Format, RawCheckpoint
from float8.checkpoint.formats.scale_keys import pair
from float8.checkpoint.formats.settings import check_settings
from float8.checkpoint.lazy_tensors import Entry
from float8.metadata import blame, get


def _read(raw: RawCheckpoint) -> dict[str, Entry]:
    with blame(raw.config.file):
        check_settings(raw.config.quantization, "activation_scale_ub")
        cap = get(raw.config.quantization, "activation_scale_ub", int | float, 1200.0)

    def build(parts: scales.Parts) -> Entry:
        if len(parts.data.shape) != 3:
            return parts.weight(scales.ROW, "auto", cap)
        # Llama 4's experts are [E, in, out]. Their scales are [E, 1, out] or [E, out, 1].
        scale = parts.required_scale()
        if scale.shape[1:2] == (1,):
            scale = scales.flipped(scale)
        parts = parts._replace(data=scales.flipped(parts.data), scale=scale)
        return parts.weight(scales.ROW, "auto", cap, transposed=True)

    return pair(raw, build)


FORMAT = Format("fbgemm_fp8", _read)
