"""HunyuanVideo's release: fp8 data in NAME.pt, and each layer's scale in NAME_map.pt."""

import dataclasses
from pathlib import Path

from float8.checkpoint.formats.base import Format, RawCheckpoint
from float8.checkpoint.formats.scale_keys import pair
from float8.checkpoint.formats.unmarked import plain_cast
from float8.checkpoint.io.data_file import DataFile
from float8.checkpoint.io.torch_file import TorchFile
from float8.checkpoint.lazy_tensors import Entry
from float8.metadata import blame


def _scale_file(weights: Path) -> Path | None:
    return weights.with_name(f"{weights.stem}_map.pt") if weights.suffix == ".pt" else None


def _detect(raw: RawCheckpoint) -> bool:
    has_map = any(file.is_file() for file in map(_scale_file, raw.files) if file)
    return has_map and bool(raw.fp8_keys())


def _read(raw: RawCheckpoint) -> dict[str, Entry]:
    tensors = dict(raw.tensors)
    prefix = "module." if any(key.startswith("module.") for key in tensors) else ""  # where DeepSpeed puts a model
    for path in filter(None, map(_scale_file, raw.files)):
        with blame(path), (data := DataFile(path)).open() as stream:
            file = TorchFile(data, stream, ())
            tensors |= {f"{prefix}{layer}.weight_scale": file.tensor(value) for layer, value in file.values.items()}
            file.check_tensors()
    raw = dataclasses.replace(raw, tensors=tensors)
    return pair(raw, lambda parts: parts.weight(None, "none") if parts.scale else plain_cast(raw, parts))


FORMAT = Format("hunyuan", _read, _detect, companion=_scale_file)
