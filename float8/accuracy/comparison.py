"""`compare`: how far a quantized model's outputs are from the original's."""

import contextlib
import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from float8._compat import _accelerate, _torch
from float8._compat._torch import own_parameters
from float8.accuracy.harm import Harms
from float8.accuracy.outputs import Output
from float8.accuracy.running import call, check_batches, evaluating
from float8.model.selection import Owner, is_convolution, owners_by_parameter
from float8.offload.weight_store import WeightStore
from float8.tensor import Float8Tensor

_LAYERS_SHOWN = 10
_CHUNK_ELEMENTS = 2**22  # a language model's logits in float32 can take gigabytes


@dataclass(frozen=True)
class LayerHarm:
    name: str  # of an fp8 weight
    harm: float  # an estimate of the KL, or without logits of the error, if only this weight were quantized


@dataclass(frozen=True, repr=False)
class Comparison:
    """Says how far a model's outputs are from the reference's. Print it for a table."""

    kl: float | None  # from the reference, in nats, as a mean over positions. None without logits, as is top1
    top1: float | None  # the share of positions at which both models' likeliest class is the same
    error: float  # the norm of the output's change over the norm of the reference's output
    layers: tuple[LayerHarm, ...]  # the most harmful first

    def __repr__(self) -> str:
        rows = [] if self.kl is None else [("KL", f"{self.kl:.3g}"), ("top-1 agreement", f"{self.top1:.2%}")]
        rows.append(("relative error", f"{self.error:.2%}"))
        if self.layers:
            rows += [("", ""), ("most harmful layers", "error alone" if self.kl is None else "KL alone")]
            spec = ".2%" if self.kl is None else ".2e"
            rows += [(layer.name, format(layer.harm, spec)) for layer in self.layers[:_LAYERS_SHOWN]]
        if len(self.layers) > _LAYERS_SHOWN:
            rows.append((f"and {len(self.layers) - _LAYERS_SHOWN} more", ""))
        width = max(len(label) for label, _ in rows)
        return "\n".join(f"{label:{width}}  {value}".rstrip() for label, value in rows)


def compare(
    reference: nn.Module,
    model: nn.Module,
    batches: Iterable[Any],
    *,
    activations: str | None = None,
    layers: bool = True,
) -> Comparison:
    """Runs both models on each batch, and measures how their outputs differ. Neither model is changed.

    Logits are an output's `logits` field. Positions that the batch's `attention_mask` calls padding do not count.

    Args:
        batches: as for `calibrate`. Each run gets a copy of its own, on its model's device.
        activations: "dynamic" or "none": how weights whose recipe says "auto" are run. A server rounds activations to
            fp8, as "dynamic" does, while "auto" on a CPU does not.
        layers: ranks the fp8 weights, which takes a backward pass through the reference for each batch. The
            reference cannot then be offloaded.
    """
    for each in (reference, model):
        if not isinstance(each, nn.Module):
            raise TypeError(f"compare takes two torch.nn.Modules, not a {type(each).__name__}")
    if reference is model:
        raise ValueError("the reference is the model itself. quantize_ works in place, so copy the model before it")
    if activations not in (None, "dynamic", "none"):
        raise ValueError(f"activations must be 'dynamic', 'none' or None, not {activations!r}")
    check_batches(batches)
    reference, model = map(_torch.unwrap_compiled, (reference, model))
    totals, harms = _Totals(), Harms(reference, model, activations) if layers else None
    with evaluating(reference), evaluating(model), _running_auto_as(model, activations):
        for_reference, for_model = _copying_for(reference, model), _copying_for(model, reference)
        for batch in batches:
            with _restoring_random_state():  # some models draw random numbers even in eval mode, as for a mask
                expected = Output.of(call(reference, batch, for_reference), batch)
            if harms:
                with _restoring_random_state():
                    harms.add(batch, for_reference)
            totals.add(expected, Output.of(call(model, batch, for_model), batch))
    return totals.result(harms.squares if harms else {})


@dataclass
class _Totals:
    elements: int = 0
    change_squared: float = 0.0
    norm_squared: float = 0.0
    positions: int = 0  # with logits
    kl: float = 0.0
    agreements: int = 0

    def add(self, expected: Output, actual: Output) -> None:
        if expected.values.shape != actual.values.shape:
            shapes = [list(output.values.shape) for output in (expected, actual)]
            raise ValueError(f"the reference's output has the shape {shapes[0]}, but the model's has {shapes[1]}")
        step = max(1, _CHUNK_ELEMENTS // expected.values.shape[1:].numel())
        for want, got in zip(expected.values.split(step), actual.values.split(step), strict=True):
            want, got = want.float(), got.to(want.device, torch.float32)
            is_masked = (want == -math.inf) & (got == -math.inf)
            self.elements += want.numel()
            self.change_squared += (got - want).masked_fill_(is_masked, 0).square_().sum().item()
            self.norm_squared += want.masked_fill(is_masked, 0).square_().sum().item()
            if expected.are_logits:
                log_p, log_q = want.log_softmax(-1), got.log_softmax(-1)
                self.kl += (log_p - log_q).mul_(log_p.exp()).masked_fill_(want == -math.inf, 0).sum().item()
                self.agreements += int((want.argmax(-1) == got.argmax(-1)).sum())
                self.positions += len(want)

    def result(self, squares: dict[str, float]) -> Comparison:
        if not self.elements:
            raise ValueError("there is nothing to compare: batches is empty, or holds only padding")

        def relative(squared: float) -> float:
            return math.sqrt(squared / max(self.norm_squared, sys.float_info.min))

        count = self.positions
        layers = [LayerHarm(name, each / 2 / count if count else relative(each)) for name, each in squares.items()]
        layers.sort(key=lambda layer: (math.isnan(layer.harm), layer.harm), reverse=True)
        kl, top1 = (self.kl / count, self.agreements / count) if count else (None, None)
        return Comparison(kl, top1, relative(self.change_squared), tuple(layers))


def _copying_for(model: nn.Module, other: nn.Module) -> Callable[[Tensor], Tensor]:
    """Returns a function that copies an input to the model's device. An input in the other's dtype gets this one's."""
    own, others = (next((p for p in each.parameters() if p.is_floating_point()), None) for each in (model, other))
    if own is None or others is None:
        return torch.clone
    device = None if own.is_meta else own.device  # an offloaded model moves its inputs itself
    dtypes = {others.dtype: own.dtype}
    return lambda tensor: tensor.to(device=device, dtype=dtypes.get(tensor.dtype), copy=True)


def _restoring_random_state() -> AbstractContextManager:
    return torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ())


@contextlib.contextmanager
def _running_auto_as(model: nn.Module, activations: str | None) -> Iterator[None]:
    store = WeightStore(model)
    with contextlib.ExitStack() as stack:
        for owner in itertools.chain.from_iterable(owners_by_parameter(model)) if activations else ():
            if _is_auto(owner):
                stand_in = functools.partial(_with_activations, owner, str(activations))
                if (loader := store.accelerate_loader_of(owner)) is not None:
                    stack.enter_context(_accelerate.while_loaded(loader, stand_in))
                elif store.loader_of(owner) is not None:  # diffusers' hooks would not move a stand-in
                    raise ValueError(
                        f"{owner.name} is offloaded. Compare first, or load with activations={activations!r}"
                    )
                else:
                    stack.enter_context(stand_in())
        yield


def _is_auto(owner: Owner) -> bool:
    weight = owner.parameter
    return isinstance(weight, Float8Tensor) and weight.recipe.activations == "auto" and not is_convolution(owner)


@contextlib.contextmanager
def _with_activations(owner: Owner, activations: str) -> Iterator[None]:
    """Puts a weight with the same data and another recipe in the place of the owner's."""
    weight: Any = owner.parameter
    if isinstance(weight, Float8Tensor):  # what accelerate loads from files of its own is dense
        recipe = dataclasses.replace(weight._layout.recipe, activations=activations)
        own_parameters(owner.module)[owner.attribute] = nn.Parameter(weight._with(recipe=recipe), requires_grad=False)
    try:
        yield
    finally:
        own_parameters(owner.module)[owner.attribute] = weight
