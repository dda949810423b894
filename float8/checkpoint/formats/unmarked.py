"""Files that no family claims: dense ones, plain casts, and scales whose shapes explain them."""

import torch
from torch import Tensor

from float8.checkpoint.formats import scales
from float8.checkpoint.formats.base import Format, RawCheckpoint
from float8.checkpoint.formats.dense import Dense
from float8.checkpoint.formats.scale_keys import EMBEDDING, is_weight, pair, refuse_other_schemes, scale_keys, widened
from float8.checkpoint.formats.settings import check_settings
from float8.checkpoint.lazy_tensors import Entry
from float8.metadata import CheckpointError, blame
from float8.recipe import FORMATS, Recipe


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


def plain_cast(raw: RawCheckpoint, parts: scales.Parts) -> Entry:
    """Reads fp8 data that has no scale. Weights stay fp8, and any dense dtype holds the other tensors exactly."""
    data, ndim = parts.data, len(parts.data.shape)
    if parts.input_scale is None and not (ndim == 2 or is_weight(parts.name) or "expert" in parts.name):
        return widened(data, parts.dtype)
    one = Entry.of(torch.ones((), dtype=torch.float32, device="cpu"), data.file)
    if not raw.is_plain_cast and not _may_be_large(raw, parts.name):
        data = data.then(_refuse_if_scaled)
    parts = parts._replace(data=data, scale=one)
    if ndim == 3 and "expert" not in parts.name:
        return parts.filters(Recipe("tensor", "none", data.dtype))
    return parts.weight(scales.TENSOR, "none" if parts.input_scale is None else "static")


def _may_be_large(raw: RawCheckpoint, name: str) -> bool:
    """Excuses embeddings, since T5's reach the hundreds. If scales are lost, the other fp8 matrices show it."""
    matrices = (key for key, entry in raw.tensors.items() if entry.dtype in FORMATS and len(entry.shape) == 2)
    return bool(EMBEDDING.search(name)) and not all(map(EMBEDDING.search, matrices))


def _refuse_if_scaled(data: Tensor) -> Tensor:
    """Refuses data that reaches the upper half of the range, as scaled data does and raw weights hardly ever do."""
    if data.numel():
        codes = max(int(data.view(torch.int8).max()), int(data.view(torch.uint8).max()) - 128)  # of either sign
        half = torch.tensor(FORMATS[data.dtype].largest / 2, device="cpu").to(data.dtype)
        if codes >= int(half.view(torch.uint8)):
            raise ValueError(
                "it is fp8 with no scale, yet fills the format's range. Its scale is likely lost, which makes it far "
                "too large. If the file is a plain cast of such large weights, pass plain_cast=True (--plain-cast)"
            )
    return data


SCALED = Format("scaled fp8", _read, _has_scales)
PLAIN_CAST = Format("plain cast", _read, lambda raw: bool(raw.fp8_keys()))
DENSE = Format("dense", _read, lambda raw: True, Dense)
