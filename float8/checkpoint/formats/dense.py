"""Writes plain bfloat16, for programs that know no fp8, such as GGUF converters and merging tools."""

import dataclasses
import re
from typing import Any

import torch

from float8.checkpoint.folder.config import with_dtype
from float8.checkpoint.formats.base import Writer
from float8.checkpoint.layouts import in_hub_layout
from float8.checkpoint.lazy_tensors import Checkpoint, Entry
from float8.tensor import Float8Tensor

_CACHE_SCALE = re.compile(r".*attn\.(\w+\.)?(q|k|v|kv|prob)_scale")


class Dense(Writer):
    @classmethod
    def arranged(cls, checkpoint: Checkpoint, model: Any, requantize: bool, is_checked: bool) -> Checkpoint:
        """Casts to bfloat16, except tensors that the model keeps in another dtype, such as a float32 router."""
        own_dtype, has_fp8 = checkpoint.main_dtype(), checkpoint.has_fp8
        entries = {
            key: _in_bfloat16(entry) if entry.recipe or entry.dtype == own_dtype else entry
            for key, entry in checkpoint.entries.items()
            if not (has_fp8 and _CACHE_SCALE.fullmatch(key))
        }
        config = checkpoint.config and with_dtype(checkpoint.config, torch.bfloat16)
        checkpoint = dataclasses.replace(checkpoint, entries=entries, config=config)
        return in_hub_layout(checkpoint, model, None)


def _in_bfloat16(entry: Entry) -> Entry:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, Float8Tensor):
            return tensor._with(dtype=torch.bfloat16).dequantize()
        return tensor.to(torch.bfloat16)

    return entry.then(convert, dtype=torch.bfloat16, recipe=None, transposed=False, columns=())
