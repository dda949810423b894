"""`quant_method: "fp8"`: DeepSeek's and Qwen's blocks, transformers' and AutoFP8's per-tensor scales, and "mxfp8"."""

import functools
import math
import statistics
from typing import Any

from torch import Tensor

from float8.checkpoint.formats import scales
from float8.checkpoint.formats.base import Format, RawCheckpoint
from float8.checkpoint.formats.scale_keys import pair
from float8.checkpoint.formats.serving import ServingWriter
from float8.checkpoint.formats.settings import check_settings
from float8.checkpoint.lazy_tensors import Entry
from float8.metadata import blame, get, sizes
from float8.recipe import WHOLE, Block, Recipe, block_of, count_blocks, granularity_of
from float8.tensor import Float8Tensor


def _read(raw: RawCheckpoint) -> dict[str, Entry]:
    config = raw.config.quantization
    with blame(raw.config.file):
        check_settings(config, "weight_block_size", "activation_scheme")
        block = config.get("weight_block_size") or (scales.MX if config["quant_method"] == "mxfp8" else None)
        block = block and sizes(block, "weight_block_size", 2)
        if (scheme := get(config, "activation_scheme", str, "dynamic").lower()) not in ("dynamic", "static", "tensor"):
            raise ValueError(f"the activation_scheme {scheme!r} is unknown")
    return pair(raw, lambda parts: parts.weight(block, "auto" if scheme == "dynamic" else "static"))


class Fp8(ServingWriter):
    default_granularity = "block"

    @functools.cached_property
    def _block(self) -> Block:
        """Chooses the config's one block size. Splitting experts inside a block leaves finer ones, which all take."""
        blocks = [block_of(entry.recipe) for entry in self.checkpoint.entries.values() if entry.recipe]
        blocks = [block for block in blocks if WHOLE not in block] or [(128, 128)]
        rows, columns = statistics.mode(blocks)
        return math.gcd(rows, *(each[0] for each in blocks if each[1] == columns and each[0] > 1)), columns

    def holds_stack(self, name: str) -> bool:
        return True

    def nearest(self, recipe: Recipe) -> Recipe:
        granularity = recipe.granularity if block_of(recipe) == self._block else granularity_of(self._block, ())
        activations = "dynamic" if recipe.activations == "dynamic" else "auto"
        return scales.as_e4m3(recipe, granularity=granularity, activations=activations)

    def split(self, name: str, w: Float8Tensor) -> dict[str, Tensor]:
        return {name: w.qdata, f"{name}_scale_inv": self.stored_scale(w)}

    def misreading(self, name: str, entry: Entry) -> str | None:
        for size, step in zip(entry.shape[-2:], self._block, strict=True):
            # Where it dequantizes, it takes the blocks to be equal if their number divides the size.
            if size > step and size % step and not size % count_blocks(size, step):
                return f"misreads the short last blocks of {name}, unless it has an sm89 GPU or later"
        return super().misreading(name, entry)

    def quantization_config(self, entries: dict[str, Entry]) -> dict[str, Any]:
        cache_scheme = self.checkpoint.quantization.get("kv_cache_scheme")
        return ({"kv_cache_scheme": cache_scheme} if cache_scheme else {}) | {
            "quant_method": "mxfp8" if self._block == scales.MX and self.is_mxfp8 else "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(self._block),
            "modules_to_not_convert": self.dense_layers(entries),
        }


FORMAT, MXFP8 = Format("fp8", _read, writer=Fp8), Format("mxfp8", _read)
