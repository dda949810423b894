"""Which of a model's parameters are weights worth quantizing, and which way round they are stored."""

import collections
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from float8.recipe import DENSE_DTYPES, Recipe, block_of, grid_shape
from float8.tensor import Float8Tensor

Filter = Callable[[nn.Module, str], bool]

_HEAD_NAMES = {"lm_head", "embed_out", "proj_out", "output", "head", "classifier", "score", "qa_outputs"}
_ROUTER_NAMES = {"router", "shared_expert_gate"}
_ATTENTION_WEIGHTS = {"in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"}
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
        return self.module._parameters[self.attribute]  # type: ignore[return-value]


class Weight(NamedTuple):
    """A parameter of two or more dimensions. It does not keep the tensor alive."""

    owners: list[Owner]  # several if it is tied
    transposed: bool  # stored [..., in, out]
    skipped: str | None  # why it is left alone


def owners_by_parameter(model: nn.Module) -> list[list[Owner]]:
    """Every parameter's places in the model, in the order of its state dict."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not a {type(model).__name__}")
    owners = collections.defaultdict(list)
    for module_name, module in model.named_modules(remove_duplicate=False):
        for attribute, parameter in module._parameters.items():
            if parameter is not None:
                owners[id(parameter)].append(Owner(module, module_name, attribute))
    return list(owners.values())


def select_weights(
    model: nn.Module, recipe: Recipe, filter_fn: Filter | None = None, convolutions: bool = False
) -> list[Weight]:
    """What `quantize_` would do to each weight. It reads no values, so the model may be on the meta device."""
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn must be a function of a module and its name, not {filter_fn!r}")
    tied = [owners for owners in owners_by_parameter(model) if not nn.parameter.is_lazy(owners[0].parameter)]
    overlaps = _overlapping_memory(model)
    heads = _output_heads(model)

    def unwanted(owner: Owner) -> str | None:
        if (kind := _kind_of(owner)) is None:
            return f"not the weight of a product ({type(owner.module).__name__})"
        if kind == "convolution" and not convolutions:
            return "convolution"
        if filter_fn is not None:
            return None if filter_fn(owner.module, owner.module_name) else "excluded by filter_fn"
        if kind == "embedding":
            return "embedding"
        if id(owner.module) in heads:
            return "output head"
        if _is_router(model, owner):
            return "MoE router"
        return "LoRA adapter" if re.search(r"(^|\.)lora_", owner.module_name) else None

    def decide(owners: list[Owner]) -> Weight:
        first, *others = owners
        reason = "already fp8" if isinstance(local_part(first.parameter), Float8Tensor) else unwanted(first)
        for other in others:
            if reason is None and (objection := unwanted(other)):
                reason = f"tied to {other.name}: {objection}"
        if reason is None and id(first.parameter) in overlaps:
            reason = f"shares memory with {overlaps[id(first.parameter)]}"
        return Weight(owners, is_transposed(first), reason or _unfit(first, recipe))

    return [decide(owners) for owners in tied if owners[0].parameter.ndim >= 2]


def quantized_bytes(shape: Sequence[int], recipe: Recipe) -> int:
    """Of a weight [..., N, K]."""
    input_scales = math.prod(shape[:-2]) if recipe.activations == "static" else 0
    return math.prod(shape) + 4 * (math.prod(grid_shape(shape, block_of(recipe))) + input_scales)


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_convolution(owner: Owner) -> bool:
    return isinstance(owner.module, nn.modules.conv._ConvNd) and owner.attribute == "weight"


def as_matrices(owner: Owner, weight: Tensor) -> Tensor:
    """The owner's weight as [..., out, in]."""
    return weight.flatten(1) if is_convolution(owner) else weight.mT if is_transposed(owner) else weight


def _unfit(owner: Owner, recipe: Recipe) -> str | None:
    parameter = owner.parameter
    if type(parameter if is_convolution(owner) else local_part(parameter)) not in (nn.Parameter, Tensor):
        return f"is a {type(parameter).__name__}"
    if parameter.dtype not in DENSE_DTYPES:
        return f"is {parameter.dtype}"
    shape = as_matrices(owner, torch.empty(parameter.shape, device="meta")).shape
    return "would not get smaller" if quantized_bytes(shape, recipe) >= shape.numel() * parameter.itemsize else None


def is_a(module: nn.Module, class_name: str) -> bool:
    """Goes by name, so as not to import the library that has the class."""
    return any(cls.__name__ == class_name for cls in type(module).__mro__)


def _kind_of(owner: Owner) -> str | None:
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
    if attribute in _ATTENTION_WEIGHTS and ndim == 2:
        return "attention"
    is_expert = re.search("expert|moe", f"{type(module).__name__} {owner.name}", re.IGNORECASE)
    return "experts" if ndim == 3 and is_expert and "bias" not in attribute else None


def is_transposed(owner: Owner) -> bool:
    module = owner.module
    if owner.parameter.ndim == 3:
        return bool(getattr(module, "is_transposed", type(module).__name__ in _UNMARKED_TRANSPOSED_EXPERTS))
    return is_a(module, "Conv1D")  # transformers' Linear with a transposed weight


def _output_heads(model: nn.Module) -> set[int]:
    """What transformers' models call their output embeddings, and a model's own children with the usual names."""
    heads = set()
    for module in model.modules():
        if callable(getter := getattr(type(module), "get_output_embeddings", None)):
            heads.add(id(getter(module)))
        is_whole_model = module is model or callable(getter) or module is getattr(model, "_orig_mod", None)
        for name, child in module.named_children():
            if name == "lm_head" or (is_whole_model and name in _HEAD_NAMES):
                heads.add(id(child))
    return heads


def _is_router(model: nn.Module, owner: Owner) -> bool:
    parent_name, _, name = owner.module_name.rpartition(".")
    if _kind_of(owner) == "router" or _ROUTER_NAMES & set(owner.module_name.split(".")):
        return True
    if name != "gate":
        return False
    # "gate" also names half of a gated MLP. A router's has experts beside it.
    parent = model.get_submodule(parent_name)
    siblings = [*parent._modules, *parent._parameters, type(parent).__name__]
    return any(re.search("experts|moe", sibling, re.IGNORECASE) for sibling in siblings)


def _overlapping_memory(model: nn.Module) -> dict[int, str]:
    """For each tensor that is tied to another through its memory alone, the other's name."""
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
    """How many elements of its storage a tensor reaches across."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
