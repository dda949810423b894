"""Which of a model's parameters are weights worth quantizing, and which way round they are stored."""

import collections
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from float8._compat import _torch
from float8._compat._torch import local_part, own_parameters
from float8._compat.classes import is_a
from float8.model import mixtures
from float8.model.heads import output_heads
from float8.model.overrides import Matcher, Overrides, check_overrides
from float8.model.sensitive_layers import sensitive_layers
from float8.model.towers import towers_in
from float8.recipe import DENSE_DTYPES, Recipe, block_of, grid_shape
from float8.tensor import Float8Tensor

Filter = Callable[[nn.Module, str], bool]

ROUTER_NAMES = {"router", "shared_expert_gate"}
ATTENTION_WEIGHTS = {"in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"}
# transformers marks most experts that are stored [E, in, out] with `is_transposed`; these it does not.
_UNMARKED_TRANSPOSED_EXPERTS = {"Llama4TextExperts", "AriaGroupedExpertsGemm"}


class Owner(NamedTuple):
    """One place where a model holds a parameter."""

    module: nn.Module
    module_name: str
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.module_name}.{self.attribute}" if self.module_name else self.attribute

    @property
    def parameter(self) -> Tensor:
        return own_parameters(self.module)[self.attribute]  # type: ignore[return-value]


class Weight(NamedTuple):
    """A parameter of two or more dimensions. It does not keep the tensor alive."""

    owners: list[Owner]  # several if it is tied
    transposed: bool  # stored [..., in, out]
    skipped: str | None  # why it is left alone
    recipe: Recipe

    @property
    def name(self) -> str:
        return self.owners[0].name


def owners_by_parameter(model: nn.Module, ties: Mapping[str, str] | None = None) -> list[list[Owner]]:
    """Returns every parameter's places in the model, in the order of its state dict.

    `ties` maps the names of parameters that are tied without being one object to the names of their sources.
    """
    require_module(model)
    owners = collections.defaultdict(list)
    for module_name, module in model.named_modules(remove_duplicate=False):
        for attribute, parameter in own_parameters(module).items():
            if parameter is not None:
                owners[id(parameter)].append(Owner(module, module_name, attribute))
    groups: dict[str, list[Owner]] = collections.defaultdict(list)
    for own in owners.values():
        groups[(ties or {}).get(own[0].name, own[0].name)] += own
    return list(groups.values())


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not a {type(model).__name__}")


def select_weights(
    model: nn.Module,
    recipe: Recipe,
    filter_fn: Filter | None = None,
    convolutions: bool = False,
    overrides: Overrides | None = None,
    ties: Mapping[str, str] | None = None,
) -> list[Weight]:
    """Returns what `quantize_` would do to each weight. It reads no values, so the model may be on the meta device.

    `ties` is as for `owners_by_parameter`: parameters may be offloaded, or yet to be tied.
    """
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn must be a function of a module and its name, not {filter_fn!r}")
    check_overrides(overrides := {} if overrides is None else overrides)
    tied = [owners for owners in owners_by_parameter(model, ties) if _has_matrices(owners[0].parameter)]
    overlaps = _overlapping_memory(model)
    heads, sensitive = output_heads(model), sensitive_layers(model)
    towers = towers_in(model) if filter_fn is None else {}
    surroundings = functools.cache(mixtures.Surroundings)  # a parent may have thousands of layers
    matcher = Matcher(overrides, [owner.name for owners in tied for owner in owners])
    matched: set[str] = set()
    effective: set[str] = set()

    def unwanted(owner: Owner) -> str | None:
        kind = _kind_of(model, owner, surroundings)
        if kind is None or (kind == "stack" and filter_fn is None):
            return f"not the weight of a product ({type(owner.module).__name__})"
        if kind == "convolution" and not convolutions:
            return "convolution"
        if filter_fn is not None:
            return None if _passes(filter_fn, owner) else "excluded by filter_fn"
        if kind == "embedding":
            return "embedding"
        is_router = kind == "router" or (kind == "linear" and _is_router(model, owner, surroundings))
        if id(owner.module) in heads and not is_router:
            return "pooler" if heads[id(owner.module)].endswith("pooler") else "output head"
        if id(owner.module) in sensitive:
            return sensitive[id(owner.module)]
        if is_router:
            return "MoE router"
        return "LoRA adapter" if re.search(r"(^|\.)lora_", owner.module_name) else None

    def decide(owners: list[Owner]) -> Weight:
        first, own_recipe = owners[0], recipe
        reason = _objection(owners, unwanted)
        own_heads = [heads[id(owner.module)] for owner in owners if id(owner.module) in heads]
        matches = matcher.matching([owner.name for owner in owners], own_heads)
        matched.update(match.glob for match in matches)
        # A recipe for a whole block must not take in its router. What is left alone has to be named.
        may_be_named = bool(matches) and all(_kind_of(model, owner, surroundings) for owner in owners)
        matches = [match for match in matches if not (match.recipe and reason) or (match.is_named and may_be_named)]
        if reason is None and (tower := towers.get(id(first.module))):
            reason = f"vision or audio tower ({tower})"
            matches = [match for match in matches if match.recipe is None or tower in match.glob]
        effective.update(match.glob for match in matches)
        if matches:
            reason = None if matches[0].recipe else f"excluded by {matches[0].glob!r}"
            own_recipe = matches[0].recipe or recipe
        if isinstance(local_part(first.parameter), Float8Tensor):
            reason = "already fp8"
        if reason is None and any("modules_to_save" in owner.module_name.split(".") for owner in owners):
            reason = "trained in full by PEFT"
        if reason is None and id(first.parameter) in overlaps:
            reason = f"shares memory with {overlaps[id(first.parameter)]}"
        return Weight(owners, is_transposed(first), reason or _unfit(first, own_recipe), own_recipe)

    weights = [decide(owners) for owners in tied]
    for glob in overrides:
        if glob not in matched:
            example = f", as in {weights[len(weights) // 2].name!r}" if weights else ""
            raise ValueError(
                f"{glob!r} in overrides matches no weight. Names are whole{example}; * stands for any text"
            )
        if glob not in effective:
            raise ValueError(
                f"{glob!r} in overrides takes no weight: those that it covers are not the weights of products, or are "
                "left alone unless a glob ends in their module's own name, or has their tower's name in it"
            )
    return weights


def _has_matrices(parameter: Tensor) -> bool:
    return not nn.parameter.is_lazy(parameter) and parameter.ndim >= 2


def _objection(owners: list[Owner], unwanted: Callable[[Owner], str | None]) -> str | None:
    """Returns why the weight stays dense. Tied weights are taken or left together."""
    for owner in owners:
        if reason := unwanted(owner):
            return reason if owner is owners[0] else f"tied to {owner.name}: {reason}"
    return None


def _passes(filter_fn: Filter, owner: Owner) -> bool:
    if isinstance(verdict := filter_fn(owner.module, owner.module_name), Recipe):
        raise TypeError(
            f"filter_fn returned a Recipe for {owner.module_name!r}, but can only say yes or no. "
            "To give layers their own recipes, pass overrides={glob: recipe}"
        )
    return bool(verdict)


def quantized_bytes(shape: Sequence[int], recipe: Recipe) -> int:
    """Returns the size in fp8 of a weight [..., N, K], with its scales."""
    input_scales = math.prod(shape[:-2]) if recipe.activations == "static" else 0
    return math.prod(shape) + 4 * (math.prod(grid_shape(shape, block_of(recipe))) + input_scales)


def is_convolution(owner: Owner) -> bool:
    return isinstance(owner.module, _torch.Convolution) and owner.attribute == "weight"


def as_matrices(owner: Owner, weight: Tensor) -> Tensor:
    """Returns the owner's weight as [..., out, in]."""
    return weight.flatten(1) if is_convolution(owner) else weight.mT if is_transposed(owner) else weight


def _unfit(owner: Owner, recipe: Recipe) -> str | None:
    parameter = owner.parameter
    if type(parameter if is_convolution(owner) else local_part(parameter)) not in (nn.Parameter, Tensor):
        return f"is a {type(parameter).__name__}"
    if parameter.dtype not in DENSE_DTYPES:
        return f"is {parameter.dtype}"
    shape = as_matrices(owner, torch.empty(parameter.shape, device="meta")).shape
    return "would not get smaller" if quantized_bytes(shape, recipe) >= shape.numel() * parameter.itemsize else None


def is_product(model: nn.Module, owner: Owner) -> bool:
    """Tells whether it is a weight that a user may choose."""
    return _kind_of(model, owner, mixtures.Surroundings) is not None


def _kind_of(model: nn.Module, owner: Owner, surroundings: Callable[[nn.Module], mixtures.Surroundings]) -> str | None:
    module, attribute, ndim = owner.module, owner.attribute, owner.parameter.ndim
    if is_convolution(owner):
        return "convolution"
    if attribute == "weight" and ndim == 2:
        if isinstance(module, nn.Embedding):
            return "embedding"
        if isinstance(module, nn.Linear) or is_a(module, "Conv1D"):
            return "linear"
        if re.search("Router|Gate$|Gating", type(module).__name__):
            return "router"
    if attribute in ATTENTION_WEIGHTS and ndim == 2:
        return "attention"
    if not mixtures.is_stack(attribute, owner.parameter) or isinstance(module, parametrize.ParametrizationList):
        return None
    parent_name, _, name = owner.module_name.rpartition(".")
    parent = surroundings(model.get_submodule(parent_name))
    return "experts" if mixtures.holds_experts(module, f"{name} {attribute}", parent, owner.parameter) else "stack"


def is_transposed(owner: Owner) -> bool:
    module = owner.module
    if owner.parameter.ndim == 3:
        return bool(getattr(module, "is_transposed", type(module).__name__ in _UNMARKED_TRANSPOSED_EXPERTS))
    return is_a(module, "Conv1D")  # transformers' Linear with a transposed weight


def _is_router(model: nn.Module, owner: Owner, surroundings: Callable[[nn.Module], mixtures.Surroundings]) -> bool:
    parent_name, _, name = owner.module_name.rpartition(".")
    if ROUTER_NAMES & set(owner.module_name.split(".")):
        return True
    return mixtures.is_beside_experts(owner.parameter, name, surroundings(model.get_submodule(parent_name)))


def _overlapping_memory(model: nn.Module) -> dict[int, str]:
    """Maps each tensor that is tied to another through its memory alone to the other's name."""
    extents = collections.defaultdict(list)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        is_plain = type(tensor) in (nn.Parameter, Tensor) and tensor.layout == torch.strided
        if is_plain and not tensor.is_meta and tensor.numel():
            extents[tensor.device].append((tensor.data_ptr(), name, tensor))
    overlaps: dict[int, str] = {}
    for on_device in extents.values():
        end, last_name, last = 0, "", None  # of the tensor that reaches furthest
        for start, name, tensor in sorted(on_device):
            if start < end:
                overlaps[id(tensor)], overlaps[id(last)] = last_name, name
            if (stop := start + span(tensor.shape, tensor.stride()) * tensor.itemsize) > end:
                end, last_name, last = stop, name, tensor
    return overlaps


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Returns how many elements of its storage a tensor reaches across."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
