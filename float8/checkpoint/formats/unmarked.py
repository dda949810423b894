"""Files that no family claims: dense ones, plain casts, and scales whose shapes explain them."""

from float8.checkpoint.formats.base import Format, RawCheckpoint
from float8.checkpoint.formats.dense import Dense
from float8.checkpoint.formats.scale_keys import pair, plain_cast, refuse_other_schemes, scale_keys
from float8.checkpoint.formats.settings import check_settings
from float8.checkpoint.lazy_tensors import Entry
from float8.metadata import CheckpointError, blame


def _read(raw: RawCheckpoint) -> dict[str, Entry]:
    if (method := raw.config.method) not in (None, "float8", "torchao"):  # these two also come as pickles
        refuse_other_schemes(raw.tensors)
        key = next((name for name, entry in raw.tensors.items() if entry.dtype.itemsize == 1), None)
        raise CheckpointError(f"quant_method {method!r} is not an fp8 format that is read", raw.config.file, key)
    if method is not None and (bare := raw.fp8_keys()):
        message = f"the config says {method}, but the file lacks the metadata that describes this weight"
        raise CheckpointError(message, raw.tensors[bare[0]].file, bare[0])
    if raw.fp8_keys():
        with blame(raw.config.file):
            check_settings(raw.config.quantization)
    if _has_scales(raw):
        return pair(raw, lambda parts: parts.weight(None, "auto" if parts.input_scale is None else "static"))
    return pair(raw, lambda parts: plain_cast(raw, parts))


def _has_scales(raw: RawCheckpoint) -> bool:
    return any(any(scale_keys(raw.tensors, name)) for name in raw.fp8_keys())


SCALED = Format("scaled fp8", _read, _has_scales)
PLAIN_CAST = Format("plain cast", _read, lambda raw: bool(raw.fp8_keys()))
DENSE = Format("dense", _read, lambda raw: True, Dense)
