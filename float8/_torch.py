"""Every private name of torch that float8 imports or calls. If torch moves one, only this file changes."""

import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.autograd import forward_ad, profiler
from torch.utils._pytree import tree_leaves as tree_leaves

DisableAutocast = torch._C._DisableAutocast
EXTENSION_PATH = torch._C.__file__
OpOverload = torch._ops.OpOverload
current_autograd_node = torch._C._current_autograd_node
scaled_mm = torch._scaled_mm

# All that follows only buys speed. Without one of these names, float8 takes a slower way to the same result.


def _true_if_missing(probe: Callable[[], Any]) -> Callable[[], Any]:
    try:
        probe()
    except AttributeError:
        return lambda: True
    return probe


may_autocast = _true_if_missing(lambda: torch._C._is_any_autocast_enabled())
may_transform = _true_if_missing(lambda: forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())
may_observe_operators = _true_if_missing(
    lambda: torch._C._len_torch_dispatch_stack() or torch._C._is_tracing() or profiler._is_profiler_enabled
)
may_profile_or_carry_tangents = _true_if_missing(
    lambda: profiler._is_profiler_enabled or forward_ad._current_level >= 0
)
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream)
_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
empty_on_current_gpu = getattr(_guards, "_empty_strided_cuda", None)  # takes a shape, strides and a dtype


def tensor_check(*tensors: torch.Tensor) -> Callable[..., bool] | None:
    """One call that says whether other tensors have these types, shapes, strides, dtypes, devices and dispatch keys.

    The keys include the thread's own, and so change under autocast, modes, tracers and torch.func.
    """
    try:
        return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[union-attr]
    except (AttributeError, TypeError):
        return None


# Importing these takes seconds, so each is found when it is first asked for. It is None if torch lacks it.
_COMPILER_NAMES = {
    "AttrSource": "torch._dynamo.source:AttrSource",
    "SubclassAttrListSource": "torch._dynamo.source:SubclassAttrListSource",
    "GraphArg": "torch._dynamo.variables.builder:GraphArg",
    "dynamo_thread_state": "torch._dynamo.symbolic_convert:tls",
    "add_python_guard": "torch._dynamo.guards:GuardBuilder.add_python_lambda_leaf_guard_to_root",
    "CallFunctionVarArgs": "torch._inductor.pattern_matcher:CallFunctionVarArgs",
    "register_graph_pattern": "torch._inductor.pattern_matcher:register_graph_pattern",
    "pass_patterns": "torch._inductor.fx_passes.post_grad:pass_patterns",
    "force_stride_order": "torch._inductor.inductor_prims:force_stride_order",
}


def __getattr__(name: str) -> Any:
    if name not in _COMPILER_NAMES:
        raise AttributeError(name)
    try:
        return pkgutil.resolve_name(_COMPILER_NAMES[name])
    except (ImportError, AttributeError):
        return None
