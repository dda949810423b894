"""What a format must say to be written."""

import dataclasses
import re
from typing import Any

import torch
from torch import Tensor

from float8.checkpoint.formats.scale_keys import is_weight, layer_of
from float8.checkpoint.lazy_tensors import Checkpoint, Entry
from float8.recipe import Recipe
from float8.tensor import Float8Tensor

# A checkpoint does not say which of its matrices are looked up rather than multiplied. These are their usual names.
EMBEDDING = re.compile(
    r"(^|\.)(wte|wpe|shared|relative_attention_bias|embed(_[a-z_]+)?|\w*(embeddings?|_embed|_emb))\.weight$"
)


class Writer:
    default_granularity: str = "row"
    needs_config = False  # and so a folder
    can_shard = True
    keeps_ties = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def obstacle(self, name: str, entry: Entry) -> str | None:
        """Why this weight cannot be stored in fp8 under any recipe."""
        return None

    def nearest(self, recipe: Recipe) -> Recipe:
        """The most similar recipe that the format holds."""
        return recipe

    def split(self, name: str, w: Float8Tensor) -> dict[str, Tensor]:
        """The tensors that store a weight. It also runs on the meta device."""
        raise NotImplementedError

    def metadata(self, entries: dict[str, Entry], ties: dict[str, str]) -> dict[str, str]:
        """For the header of the file that holds these entries."""
        return {}

    def quantization_config(self, entries: dict[str, Entry]) -> dict[str, Any] | None:
        return None


def only_linear(name: str, entry: Entry, ndims: tuple[int, ...] = (2,)) -> str | None:
    """The obstacle in formats whose readers look for scales in Linear layers alone."""
    if entry.transposed:
        return "a transposed weight"
    if entry.columns:
        return "a convolution"
    if len(entry.shape) not in ndims:
        return "stacked experts"
    if EMBEDDING.search(name):
        return "an embedding"
    return None if is_weight(name) or len(entry.shape) == 3 else "a weight that is not a Linear layer's"


def as_e4m3(recipe: Recipe, **changes: Any) -> Recipe:
    return dataclasses.replace(recipe, dtype=torch.float8_e4m3fn, activation_cap=None, **changes)


def dense_layers(entries: dict[str, Entry]) -> list[str]:
    """The layers that other readers must be told to leave alone. A tied head is one, though it is not stored."""
    matrices = [name for name, entry in entries.items() if len(entry.shape) == 2 and entry.recipe is None]
    layers = [layer_of(name) for name in matrices if is_weight(name)]
    return layers + ["lm_head"] * ("lm_head.weight" not in entries)
