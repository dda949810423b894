"""Reads and writes safetensors files one tensor at a time."""

import contextlib
import ctypes
import functools
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from float8.checkpoint.io.data_file import DataFile
from float8.checkpoint.lazy_tensors import Entry, tensor_shape
from float8.metadata import CheckpointError, blame, check_size, dtype_name, get, parse_json, sizes

_DTYPES = {
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def read(file: DataFile) -> tuple[dict[str, Entry], dict[str, str]]:
    """Returns the file's tensors, which are still unread, and its metadata."""
    with file.open() as stream:
        check_size(length := int.from_bytes(stream.read(8), "little"))
        try:
            with safetensors.safe_open(file.path, "pt", backend="pread") as opened:
                metadata, parts = opened.metadata() or {}, {key: opened.get_slice(key) for key in opened.offset_keys()}
                layout = {key: (part.get_dtype(), part.get_shape()) for key, part in parts.items()}
        except safetensors.SafetensorError as error:
            _explain_truncation(file.path)
            raise ValueError(f"not a valid safetensors file: {error}") from None

    entries, start = {}, 8 + length  # the library has checked that each tensor starts where the last one ends
    for key, (code, shape) in layout.items():
        with blame(file.path, key):
            if code not in _DTYPES:
                raise ValueError(f"holds {code.replace('F', 'fp', 1)} data, which is not fp8")
            shape, dtype = tensor_shape(shape), _DTYPES[code]
        flat = Entry(shape, dtype, functools.partial(file.read, start, math.prod(shape), dtype), file.path)
        entries[key] = flat.then(functools.partial(Tensor.view, size=shape))
        start += math.prod(shape) * dtype.itemsize
    return dict(sorted(entries.items())), metadata


def _explain_truncation(path: Path) -> None:
    """Raises if the file is cut short, which the library would report as a fault in its header."""
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        text = stream.read(length)
    if len(text) < length:
        raise ValueError("the file is truncated inside its header")
    available, ends = path.stat().st_size - 8 - length, {}
    with contextlib.suppress(ValueError, AttributeError):  # then the library's own message stands
        tensors = {key: item for key, item in parse_json(text).items() if key != "__metadata__"}
        ends = {key: sizes(get(item, "data_offsets", list), "offsets", 2, 0)[1] for key, item in tensors.items()}
    if cut := [key for key, end in ends.items() if end > available]:
        message = f"the file is truncated here; it lacks {max(ends.values()) - available} bytes"
        raise CheckpointError(message, path, min(cut, key=ends.__getitem__))


def write(
    path: Path, layout: Mapping[str, Tensor], metadata: Mapping[str, str], tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """Writes `tensors` as they come, given their shapes and dtypes in `layout`. The library would hold them all."""
    header: dict[str, dict] = {"__metadata__": dict(metadata)}
    offset = 0
    for key in sorted(layout, key=lambda key: -layout[key].itemsize):  # which aligns each to its own item size
        shape, dtype = list(layout[key].shape), layout[key].dtype
        if dtype not in _CODES or key in header:
            raise ValueError(f"safetensors cannot store {key}, of {dtype_name(dtype)}")
        start, offset = offset, offset + math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, offset]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    check_size(len(text))

    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for key, tensor in tensors:
            if (tensor.shape, tensor.dtype) != (layout[key].shape, layout[key].dtype):
                raise RuntimeError(f"{key} changed its shape or dtype while it was being saved")
            tensor = tensor.cpu().resolve_conj().resolve_neg().contiguous()
            stream.seek(8 + len(text) + header[key]["data_offsets"][0])
            stream.write(_memory_of(tensor))
            del tensor  # before the next one is made


def _memory_of(tensor: Tensor) -> memoryview:
    """Views a contiguous CPU tensor as bytes, which torch does only by numpy. The caller keeps the tensor alive."""
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr()))
