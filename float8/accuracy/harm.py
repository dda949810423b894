"""How much each fp8 weight would change a model's output if it were the only one, from one backward pass a batch.

To first order, a change d of a weight moves the output by J d. The square of that, or for logits the KL, is the mean of
(gradient · d)² over random directions sent backwards from the output. Rows of a weight round independently, as do the
tokens of its input, so each is squared by itself. One direction then gives thousands of samples.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from float8._compat.classes import is_a
from float8.accuracy.outputs import Output
from float8.accuracy.running import arguments_of, copy_of
from float8.model.selection import Owner, as_matrices, owners_by_parameter
from float8.offload.weight_store import WeightStore, loads_weights
from float8.tensor import Float8Tensor

_WAY_OUT = "pass layers=False (--no-layers) to compare only the outputs"


class Harms:
    """Sums each fp8 weight's harm in `squares`: twice the KL, or without logits the output's squared change."""

    def __init__(self, reference: nn.Module, model: nn.Module, activations: str | None) -> None:
        self._reference, self._generator = reference, torch.Generator().manual_seed(0)
        self._store, self._activations = WeightStore(model), activations
        # A tied weight goes by the name of its first owner.
        originals = {owner.name: owners[0] for owners in owners_by_parameter(reference) for owner in owners}
        self._pairs: list[tuple[Owner, Owner]] = []
        for owner, *_ in owners_by_parameter(model, self._store.ties()):
            if isinstance(owner.parameter, Float8Tensor):
                original = originals.get(owner.name)
                if original is None or original.parameter.shape != owner.parameter.shape:
                    raise ValueError(f"the reference has no {owner.name} {list(owner.parameter.shape)}; {_WAY_OUT}")
                self._pairs.append((original, owner))
        if self._pairs and any(map(loads_weights, reference.modules())):
            raise ValueError(f"the reference is offloaded, but ranking layers holds all of its weights; {_WAY_OUT}")
        self.squares = {owner.name: 0.0 for _, owner in self._pairs}

    def add(self, batch: Any, convert: Callable[[Tensor], Tensor]) -> None:
        """Adds one batch's estimates. `convert` copies an input for the reference."""
        if not self._pairs:
            return
        with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as hooks:
            named = (*self._reference.named_parameters(), *self._reference.named_buffers())
            tensors = {name: _traceable(tensor) for name, tensor in named}
            leaves = []
            for original, owner in self._pairs:
                leaf = tensors[original.name]
                leaf = leaf.dequantize() if isinstance(leaf, Float8Tensor) else leaf
                tensors[original.name] = leaf.requires_grad_()
                hooks.enter_context(leaf.register_post_accumulate_grad_hook(functools.partial(self._add_weight, owner)))
                if isinstance(original.module, nn.Linear) or is_a(original.module, "Conv1D"):
                    hooks.enter_context(original.module.register_forward_hook(functools.partial(self._watch, owner)))
                leaves.append(leaf)
            args, kwargs = arguments_of(copy_of(batch, convert))
            output = Output.of(torch.func.functional_call(self._reference, tensors, args, kwargs), batch)
            if not output.values.requires_grad:
                raise ValueError(f"ranking layers needs gradients, and the reference's output has none; {_WAY_OUT}")
            try:
                output.values.backward(self._direction(output), inputs=leaves)
            except RuntimeError as error:  # as when the forward writes to a tensor that its gradient needs
                raise type(error)(f"the backward pass that ranks the layers failed; {_WAY_OUT}. {error}") from error

    def _direction(self, output: Output) -> Tensor:
        """Draws a direction whose covariance is the identity, or for logits the Fisher information of their softmax."""
        values = output.values.detach()
        generator = torch.Generator(values.device).manual_seed(int(torch.randint(2**62, (), generator=self._generator)))
        noise = torch.randn(values.shape, device=values.device, generator=generator)
        if output.are_logits:
            probabilities = values.float().softmax(-1)
            noise *= probabilities.sqrt()
            noise -= probabilities.mul_(noise.sum(-1, keepdim=True))
        return noise.to(values.dtype)

    def _add_weight(self, owner: Owner, leaf: Any) -> None:
        gradient, leaf.grad = leaf.grad, None  # so that only one is held at a time
        change = _in_float32(self._store.read(owner).to(leaf.device)).sub_(leaf)
        self._add(owner, as_matrices(owner, change.mul_(gradient)))

    def _watch(self, owner: Owner, module: nn.Module, args: tuple, output: Any) -> Any:
        if not (args and isinstance(output, Tensor) and output.requires_grad):
            return output
        output.register_hook(functools.partial(self._add_activations, owner, args[0].detach()))
        return output.clone()  # a later write to the output itself would drop the hook

    def _add_activations(self, owner: Owner, x: Tensor, gradient: Tensor) -> None:
        weight: Any = as_matrices(owner, self._store.read(owner))
        if not isinstance(weight, Float8Tensor):
            return
        if weight.recipe.activations == "auto" and self._activations:  # only a loaded weight has a stand-in
            weight = weight._with(recipe=dataclasses.replace(weight._layout.recipe, activations=self._activations))
        if weight.recipe.activations in ("dynamic", "static"):
            weight = weight.to(self._store.execution_device(owner))
            x = x.to(weight.device, weight.dtype)
            change = F.linear(x, weight).float() - F.linear(x.float(), weight.dequantize(torch.float32))
            self._add(owner, change.to(gradient.device).mul_(gradient))

    def _add(self, owner: Owner, terms: Tensor) -> None:
        self.squares[owner.name] += terms.sum(-1).square().sum().item()


def _in_float32(weight: Tensor) -> Tensor:
    """Returns a copy in float32. What accelerate keeps in files of its own is dense."""
    return weight.dequantize(torch.float32) if isinstance(weight, Float8Tensor) else weight.to(torch.float32, copy=True)


def _traceable(tensor: Tensor) -> Tensor:
    """Returns a tensor that autograd can trace, as it cannot one that was made in inference mode."""
    return tensor.detach().clone() if tensor.is_inference() else tensor.detach()
