"""transformers' experts implementation "float8". Importing this registers it."""

import collections
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function_unary
from transformers import PreTrainedModel
from transformers.integrations import moe

from float8 import ops
from float8._compat._torch import is_exporting, may_transform
from float8._compat._transformers import DEFAULT_GATE, GATE
from float8.tensor import Float8Tensor
from float8.tensor.experts import grouped_mm_with_fp8_gradients, repeat_mixture
from float8.tensor.wrapper import FUNCTIONS

NAME = "float8"
# By the name of the class. Any other function runs as it is, between the two products.
_FUNCTIONS = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation"), "gelu_tanh"),
    "GELUActivation": "gelu",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
}


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    up_name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, up_name), module.down_proj
    biases = (getattr(module, f"{up_name}_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    if not (type(up) is Float8Tensor and type(down) is Float8Tensor) or getattr(module, "has_post_expert_norm", False):
        return _transformers_own(module, hidden_states, top_k_index, top_k_weights)

    has_own_gate = module.has_gate and not _has_default_gate(module)
    function = None if has_own_gate else _FUNCTIONS.get(type(module.act_fn).__name__)
    form = module.is_transposed, function, module.has_gate
    if not (torch.compiler.is_compiling() or has_torch_function_unary(None)):  # no function mode is on
        out = repeat_mixture(hidden_states, top_k_index, top_k_weights, up, down, *biases, *form)
        if out is not None:
            return out

    tensors = hidden_states, top_k_weights, up, down, *biases
    needs_gradient = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
    if needs_gradient or may_transform() or is_exporting():
        return _transformers_own(module, hidden_states, top_k_index, top_k_weights)

    x = hidden_states.to(dtype := up.dtype)
    up_bias, down_bias = (None if bias is None else bias.to(dtype) for bias in biases)
    if function:
        out = torch.ops.float8._experts.default(x, top_k_index, top_k_weights, up, down, up_bias, down_bias, *form)
        return out.to(hidden_states.dtype)

    rows, positions, offsets = ops.sort_rows(x, top_k_index, up.shape[0])
    rows = torch.ops.float8._grouped_experts.default(rows, offsets, up, up_bias, module.is_transposed)
    rows = getattr(module, GATE)(rows) if module.has_gate else module.act_fn(rows)
    rows = torch.ops.float8._grouped_experts.default(rows.to(dtype), offsets, down, down_bias, module.is_transposed)
    return ops.weighted_sum(rows, top_k_weights, positions).to(hidden_states.dtype)


def _transformers_own(*arguments: Any) -> Tensor:
    return moe.ALL_EXPERTS_FUNCTIONS["grouped_mm"](*arguments)


def _has_default_gate(module: Any) -> bool:
    return getattr(type(module), GATE) is getattr(moe, DEFAULT_GATE, None) and GATE not in module.__dict__


moe.ALL_EXPERTS_FUNCTIONS.register(NAME, forward)
FUNCTIONS[torch.ops.transformers.grouped_mm_fallback] = grouped_mm_with_fp8_gradients


def update_implementations(model: nn.Module) -> None:
    """Gives a model this implementation in place of its default, exactly while it has fp8 experts."""
    has_fp8: dict[int, bool] = collections.defaultdict(bool)  # by the config that chooses for the experts
    for module in model.modules():
        if hasattr(module, "has_gate") and "config" in vars(module):
            has_fp8[id(module.config)] |= isinstance(getattr(module, "down_proj", None), Float8Tensor)
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and (is_fp8 := has_fp8.get(id(part.config))) is not None:
            default = part.get_correct_experts_implementation(None)
            if part.get_experts_implementation()[""] == (default if is_fp8 else NAME):
                part.set_experts_implementation(NAME if is_fp8 else default)
