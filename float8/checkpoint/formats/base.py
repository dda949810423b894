"""What a family of formats declares: how it is detected, read and written."""

import functools
import statistics
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from float8.checkpoint.folder.config import GUARD, Config
from float8.checkpoint.formats import scales
from float8.checkpoint.io.torch_file import TorchFile
from float8.checkpoint.lazy_tensors import Checkpoint, Entry
from float8.recipe import DENSE_DTYPES, FORMATS, Recipe, block_of
from float8.tensor import Float8Tensor


@dataclass
class RawCheckpoint:
    """Holds the tensors as the files do, with data and scales apart."""

    files: list[Path]
    folder: Path | None
    config: Config
    tensors: dict[str, Entry] = field(default_factory=dict)
    metadata: dict[Path, dict[str, str]] = field(default_factory=dict)  # of each safetensors file
    ties: dict[str, str] = field(default_factory=dict)
    is_plain_cast: bool = False  # the user says that weights without scales never had any
    claimed_metadata: set[str] = field(default_factory=set)  # the keys that the reader took as its own

    def fp8_keys(self) -> list[str]:
        return [key for key, entry in self.tensors.items() if entry.dtype in FORMATS]

    def distinct_metadata(self) -> Iterable[tuple[Path, dict[str, str]]]:
        """Returns each different header once, since some writers repeat the whole checkpoint's in every shard."""
        return {frozenset(metadata.items()): (file, metadata) for file, metadata in self.metadata.items()}.values()

    def dense_dtype(self) -> torch.dtype:
        """Returns the dtype that fp8 weights stand for, where it is not recorded: the config's, or other tensors'."""
        dense = {key: entry for key, entry in self.tensors.items() if entry.dtype in DENSE_DTYPES}
        fp8 = set(self.fp8_keys())
        biases = [entry.dtype for key, entry in dense.items() if key.removesuffix("bias") + "weight" in fp8]
        others = [entry.dtype for key, entry in dense.items() if "scale" not in key.rpartition(".")[2]]
        return self.config.dtype or statistics.mode(biases or others or [torch.bfloat16])


class Writer:
    default_granularity: str = "row"
    needs_config = False  # and so a folder
    can_shard = True
    keeps_ties = False
    readers: tuple[str, ...] = ()  # the other programs whose rules are known
    default_readers: tuple[str, ...] = ()

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @classmethod
    def arranged(cls, checkpoint: Checkpoint, model: Any, requantize: bool, is_checked: bool) -> Checkpoint:
        """Gives the checkpoint the names and layouts that its readers want. `model` is the one it came from, if any."""
        return checkpoint

    @functools.cached_property
    def is_mxfp8(self) -> bool:
        """Tells whether there are groups of 32, and all have powers of two as scales. It has to read them."""
        groups = [e for e in self.checkpoint.entries.values() if e.recipe and block_of(e.recipe) == scales.MX]
        return bool(groups) and all(map(scales.is_mxfp8, groups))

    def obstacle(self, name: str, entry: Entry) -> str | None:
        """Says why this weight cannot be stored in fp8 under any recipe, or returns None."""
        is_linear = all(layer.is_linear for layer in self.checkpoint.layers.get(name, ()))
        return None if is_linear else "a weight that is not a Linear layer's"

    def nearest(self, recipe: Recipe) -> Recipe:
        """Returns the most similar recipe that the format holds."""
        return recipe

    def split(self, name: str, w: Float8Tensor) -> dict[str, Tensor]:
        """Returns the tensors that store a weight. It also runs on the meta device."""
        raise NotImplementedError

    def parts(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        return self.split(name, tensor) if isinstance(tensor, Float8Tensor) else {name: tensor}

    def objections(self, entries: dict[str, Entry], readers: Collection[str]) -> list[str]:
        """Says why these readers would refuse or misread what the format can hold, and names the way out."""
        return []

    def metadata(self, entries: dict[str, Entry], ties: dict[str, str]) -> dict[str, str]:
        """Returns the header of the file that holds these entries."""
        return {}

    def quantization_config(self, entries: dict[str, Entry]) -> dict[str, Any]:
        return {"quant_method": "float8"}  # which other libraries do not know

    def guard(self, entries: dict[str, Entry]) -> str | None:
        """Returns the error with which transformers is to refuse the checkpoint, if it would misread it."""
        return GUARD


@dataclass(frozen=True)
class Format:
    name: str
    read: Callable[[RawCheckpoint], dict[str, Entry]]
    detect: Callable[[RawCheckpoint], bool] | None = None  # by default, config.json gives the name as its quant_method
    writer: type[Writer] | None = None
    config_file: str | None = None  # one of its own, beside config.json
    companion: Callable[[Path], Path | None] = lambda weights: None  # a file that a file of weights may need
    records_transposition: bool = False
    # A weight that torch.save wrote is a call of `pickle_function`, and may name the other globals.
    pickle_function: str | None = None
    pickle_globals: Collection[str] = ()
    unpickle: Callable[[str, Any, TorchFile], Entry] | None = None
