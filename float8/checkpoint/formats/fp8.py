"""`quant_method: "fp8"`: DeepSeek's and Qwen's blocks, transformers' and AutoFP8's per-tensor scales, and "mxfp8"."""

import collections
import functools
from typing import Any

from torch import Tensor

from float8.checkpoint.formats import scales
from float8.checkpoint.formats.base import Format, RawCheckpoint, Writer
from float8.checkpoint.formats.scale_keys import dense_layers, only_linear, pair
from float8.checkpoint.lazy_tensors import Entry
from float8.model.metadata import blame, get, sizes
from float8.recipe import WHOLE, Block, Recipe, block_of, count_blocks, granularity_of
from float8.tensor import Float8Tensor


def _read(raw: RawCheckpoint) -> dict[str, Entry]:
    config = raw.config.quantization
    with blame(raw.config.file):
        block = config.get("weight_block_size") or (scales.MX if config["quant_method"] == "mxfp8" else None)
        block = block and sizes(block, "weight_block_size", 2)
        if (scheme := get(config, "activation_scheme", str, "dynamic").lower()) not in ("dynamic", "static", "tensor"):
            raise ValueError(f"the activation_scheme {scheme!r} is unknown")
    return pair(raw, lambda parts: parts.weight(block, "auto" if scheme == "dynamic" else "static"))


class Fp8(Writer):
    default_granularity = "block"
    needs_config = True

    @functools.cached_property
    def _block(self) -> Block:
        """The config has room for only one."""
        blocks = [block_of(entry.recipe) for entry in self.checkpoint.entries.values() if entry.recipe]
        return collections.Counter([b for b in blocks if WHOLE not in b] or [(128, 128)]).most_common(1)[0][0]

    def obstacle(self, name: str, entry: Entry) -> str | None:
        return only_linear(name, entry, ndims=(2, 3))

    def nearest(self, recipe: Recipe) -> Recipe:
        granularity = recipe.granularity if block_of(recipe) == self._block else granularity_of(self._block, ())
        activations = "dynamic" if recipe.activations == "dynamic" else "auto"
        return scales.as_e4m3(recipe, granularity=granularity, activations=activations)

    def split(self, name: str, w: Float8Tensor) -> dict[str, Tensor]:
        return {name: w.qdata, f"{name}_scale_inv": w.scale}

    def guard(self, entries: dict[str, Entry]) -> str | None:
        """Without an fp8 GPU, transformers dequantizes as it loads, and does not know every layout."""
        for name, entry in entries.items():
            if entry.recipe and (fault := _misreading(entry.stored_shape, self._block)):
                return (
                    f"float8. On a CPU or before sm89, transformers misreads the {fault} of {name}. Open this "
                    "checkpoint with float8.from_pretrained, or on a later GPU pass fusion_config={}"
                )
        return None

    def quantization_config(self, entries: dict[str, Entry]) -> dict[str, Any]:
        dense_experts = [n for n, e in entries.items() if len(e.shape) == 3 and e.recipe is None and "expert" in n]
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(self._block),
            "modules_to_not_convert": dense_layers(entries) + sorted({n.rpartition(".")[0] for n in dense_experts}),
        }


def _misreading(shape: tuple[int, ...], block: Block) -> str | None:
    if len(shape) > 2:
        return "stacked experts"
    # It takes the blocks to be equal wherever their number divides the size.
    for size, step in zip(shape, block, strict=True):
        if size > step and size % step and not size % count_blocks(size, step):
            return "short last blocks"
    return None


FORMAT, MXFP8 = Format("fp8", _read, writer=Fp8), Format("mxfp8", _read)
