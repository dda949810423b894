"""The parts of a model's output that are compared."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8._compat._torch import tree_leaves


class Output(NamedTuple):
    values: Tensor  # logits [positions, classes], or else all floating-point results in one vector
    are_logits: bool

    @classmethod
    def of(cls, output: Any, batch: Any) -> "Output":
        """Leaves out the positions that the batch's attention mask calls padding."""
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
        if isinstance(logits, Tensor) and logits.ndim and logits.shape[-1] > 1:  # one logit is no distribution
            return cls(_unpadded(logits, batch).reshape(-1, logits.shape[-1]), True)
        leaves = tree_leaves(dict(output) if isinstance(output, Mapping) else output)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
        if not tensors:
            raise TypeError(f"the model returns a {type(output).__name__} with no floating-point tensor to compare")
        return cls(torch.cat([_unpadded(tensor, batch).flatten() for tensor in tensors]), False)


def _unpadded(tensor: Tensor, batch: Any) -> Tensor:
    if not isinstance(batch, Mapping):
        return tensor
    has_decoder = "decoder_input_ids" in batch or "decoder_inputs_embeds" in batch
    mask = batch.get("decoder_attention_mask" if has_decoder else "attention_mask")
    fits = isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape == tensor.shape[:-1]
    return tensor[mask.to(tensor.device, torch.bool)] if fits else tensor  # type: ignore[union-attr]
