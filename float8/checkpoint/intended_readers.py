"""Refuses to write what the programs that a checkpoint is meant for would refuse or misread."""

import re
from collections.abc import Collection

from float8._compat._torch import COMPILED_CHILD
from float8.checkpoint.formats.base import Writer
from float8.checkpoint.formats.vllm_rules import SERVERS
from float8.checkpoint.lazy_tensors import Entry

UNCHECKED_READERS = ("float8", "other")
READERS = (*SERVERS, "transformers", "comfyui", *UNCHECKED_READERS)
ANOTHER_READER = "If float8.load_ or another program is to read it, pass reader='float8' or 'other' (--reader)"

# A key that shows a wrapper which no config describes, and the way to take that off.
_WRAPPERS = {
    re.compile(r"(^|\.)base_layer\."): (
        "has adapters in it. Merge them with a PeftModel's merge_and_unload(), or in diffusers with fuse_lora() and "
        "then unload_lora_weights(). Or save the adapter with its own library, and load the model again without it: "
        "float8.apply_lora_ can then merge the adapter"
    ),
    re.compile(r"\.to_k_ip\."): "has an IP-Adapter in it. Take that off with unload_ip_adapter()",
    re.compile(
        rf"(^|\.){COMPILED_CHILD}\."
    ): "has parts that torch.compile wraps. Use module.compile(), which keeps the names",
}


def readers_of(format: str, writer: Writer, reader: str | None) -> tuple[str, ...]:
    """Returns the reader that the user names, or else those that the format is for."""
    if reader not in (None, *(possible := (*writer.readers, *UNCHECKED_READERS))):
        raise ValueError(f"the {format} format's reader is one of {', '.join(map(repr, possible))}, not {reader!r}")
    return writer.default_readers if reader is None else (reader,)


def check_readers(readers: Collection[str], writer: Writer, entries: dict[str, Entry]) -> None:
    if objections := writer.objections(entries, readers):
        if willing := [each for each in writer.readers if not writer.objections(entries, [each])]:
            objections.append(f"If it is only for {willing[0]}, pass reader={willing[0]!r} (--reader)")
        raise ValueError(". ".join([*objections, ANOTHER_READER]))


def refuse_wrappers(keys: Collection[str], *more_advice: str) -> None:
    """Refuses keys that a wrapper has renamed, since other programs would fill those layers with random values."""
    for pattern, problem in _WRAPPERS.items():
        if key := next(filter(pattern.search, keys), None):
            raise ValueError(". ".join([f"{key}: the model {problem}", *more_advice]))
