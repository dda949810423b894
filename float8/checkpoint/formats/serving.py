"""What the formats that vLLM, SGLang and transformers read have in common."""

import dataclasses
import re
from collections.abc import Collection
from typing import Any

from torch import Tensor

from float8.checkpoint.formats import scales
from float8.checkpoint.formats.base import Writer
from float8.checkpoint.formats.scale_keys import is_weight, layer_of, only_linear
from float8.checkpoint.formats.vllm_rules import SERVERS, broken_rules, names_in_sglang
from float8.checkpoint.layouts import in_hub_layout
from float8.checkpoint.lazy_tensors import Checkpoint, Entry
from float8.kernels.gemm import mxfp8
from float8.names.language_models import ONE_EXPERT, STACK
from float8.recipe import block_of
from float8.tensor import Float8Tensor

_EXPERTS = re.compile(r".+\.experts(?=\.|$)")


class ServingWriter(Writer):
    needs_config = True
    readers = (*SERVERS, "transformers")
    default_readers = tuple(SERVERS)
    has_config_groups = False
    unstacked_by_transformers: tuple[str, ...] = ()  # architectures whose experts it then takes only one by one

    @classmethod
    def arranged(cls, checkpoint: Checkpoint, model: Any, requantize: bool, is_checked: bool) -> Checkpoint:
        checkpoint = in_hub_layout(checkpoint, model, cls.unstacked_by_transformers)
        return dataclasses.replace(checkpoint, entries=dict(sorted(checkpoint.entries.items())))

    def stored_scale(self, w: Float8Tensor) -> Tensor:
        return mxfp8.exponents(w.scale) if block_of(w.recipe) == scales.MX and self.is_mxfp8 else w.scale

    def obstacle(self, name: str, entry: Entry) -> str | None:
        obstacle = only_linear(name, entry)
        if obstacle == "stacked experts" and len(entry.shape) == 3 and self.holds_stack(name):
            return None
        return obstacle or super().obstacle(name, entry)

    def holds_stack(self, name: str) -> bool:
        return is_weight(name)  # as in Granite's checkpoints

    def objections(self, entries: dict[str, Entry], readers: Collection[str]) -> list[str]:
        servers = [reader for reader in readers if reader in SERVERS]
        objections = broken_rules(entries, servers, self.is_mxfp8, self.has_config_groups)
        stacks = [key for key, entry in entries.items() if STACK.fullmatch(key) and not entry.recipe]
        if servers and stacks and not self.checkpoint.layers and self.checkpoint.format == "memory":
            objections.append(f"Servers may skip {stacks[0]}, which is transformers' own name. Save the model itself")
        if "transformers" in readers and (fault := self._first_misreading(entries)):
            objections.append(f"transformers {fault}. Leave those layers dense with filter_fn (--exclude)")
        return objections

    def guard(self, entries: dict[str, Entry]) -> str | None:
        fault = self._first_misreading(entries)
        return fault and f"float8. transformers {fault}. Open this checkpoint with float8.from_pretrained"

    def _first_misreading(self, entries: dict[str, Entry]) -> str | None:
        faults = (self.misreading(name, entry) for name, entry in entries.items() if entry.recipe)
        return next(filter(None, faults), None)

    def misreading(self, name: str, entry: Entry) -> str | None:
        """Says what transformers would get wrong about an fp8 weight, without an error."""
        if len(entry.shape) > 2:
            return f"drops the scales of stacked experts, such as {name}"
        is_unstacked = (self.checkpoint.config or {}).get("model_type") in self.unstacked_by_transformers
        if ONE_EXPERT.fullmatch(name) and self.checkpoint.layers.get(name) == [] and not is_unstacked:
            return f"has no place for this architecture's experts one by one, such as {name}"
        # Where it dequantizes, it pairs a weight with its scales by patterns on the word "weight".
        layers = self.checkpoint.layers.get(name, ()) if self.may_be_dequantized() else ()
        if any(layer.is_split_with_scales or layer.name.endswith("weight") for layer in layers):
            return f"drops the scales of {name} when it dequantizes"
        return None

    def may_be_dequantized(self) -> bool:
        """Tells whether transformers may dequantize the weights while it loads them, as on a CPU."""
        return True

    def names_of(self, key: str) -> list[str]:
        """Returns the names by which a group of the config has to target a weight."""
        aliases = [name for name in names_in_sglang(key) if f"{name}.weight" not in self.checkpoint.entries]
        return [*self._layer_names(key), *aliases]

    def _layer_names(self, key: str) -> list[str]:
        """Servers go by the checkpoint's name for a weight's layer, and transformers by the model's."""
        own = layer_of(key) if is_weight(key) else key.rpartition(".")[0]
        return list(dict.fromkeys([own, *(layer.name for layer in self.checkpoint.layers.get(key, ()))]))

    def dense_layers(self, entries: dict[str, Entry]) -> list[str]:
        """Lists the layers that readers must leave alone. A layer's experts have one name, if all are dense."""
        unstored = [key for key in (*self.checkpoint.layers, "lm_head.weight") if key not in entries]
        weights = [
            key
            for key, entry in entries.items()
            if len(entry.shape) > 1 and (is_weight(key) or (len(entry.shape) == 3 and "expert" in key))
        ]
        fp8 = {name for key in weights if entries[key].recipe for name in self._layer_names(key)}
        fp8 |= {_experts_or(name) for name in fp8}
        dense = (name for key in (*unstored, *weights) for name in self._layer_names(key) if name not in fp8)
        return sorted({name if _experts_or(name) in fp8 else _experts_or(name) for name in dense})


def _experts_or(name: str) -> str:
    return match[0] if (match := _EXPERTS.match(name)) else name
