"""Every private name of torch that float8 imports or calls. If torch moves one, only this file changes."""

import contextlib
import copy
import operator
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._C import DispatchKey
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad, profiler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

# The dispatcher.
BelowADInplaceOrView = torch._C._AutoDispatchBelowADInplaceOrView
DisableAutocast = torch._C._DisableAutocast
DisableTorchDispatch = torch._C._DisableTorchDispatch
DisableTorchFunction = torch._C.DisableTorchFunction
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
ForceDispatchKeyGuard = torch._C._ForceDispatchKeyGuard
current_autograd_node = torch._C._current_autograd_node
excluded_keys, included_keys = torch._C._dispatch_tls_local_exclude_set, torch._C._dispatch_tls_local_include_set

# Operators.
OpOverload = torch._ops.OpOverload
check, scaled_mm, keep_gpu_busy = torch._check, torch._scaled_mm, torch.cuda._sleep
grouped_mm = torch._grouped_mm
foreach_add_, foreach_copy_, foreach_norm = torch._foreach_add_, torch._foreach_copy_, torch._foreach_norm
never_compiled = torch._disable_dynamo  # unlike torch.compiler.disable, it does not import the compiler
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
schema_of, overload_name = operator.attrgetter("_schema"), operator.attrgetter("_overloadname")


def is_exporting() -> bool:
    """Reads the flag where there is one, since torch 2.11's public function also says yes under `torch.compile`."""
    return getattr(torch.compiler, "_is_exporting_flag", True) and torch.compiler.is_exporting()


def run_kernel(op: Any, key: DispatchKey, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(key, *args, **kwargs)


def is_forward_mode_on() -> bool:
    """Tells whether this runs inside `forward_ad.dual_level`, as all of `torch.func.jvp` and `jacfwd` does."""
    return forward_ad._current_level >= 0


def is_below_autograd() -> bool:
    """Tells whether autograd has already dealt with the running op, as it has in `__torch_dispatch__`."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.AutogradFunctionality)


def is_in_checkpoint() -> bool:
    """Tells whether this runs inside a function that `torch.utils.checkpoint` runs without reentrance."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def is_in_autograd_function() -> bool:
    """Tells whether this runs in the `forward` of a `torch.autograd.Function`, as a reentrant checkpoint does at first.

    Unlike `no_grad`, that turns forward mode off too. Compiled code says no, since Dynamo has no guard for that state.
    """
    return not (torch.compiler.is_compiling() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


# Tensor subclasses, and their storage.
disabled_torch_function = torch._C._disabled_torch_function_impl
make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
throw_on_mutable_data_ptr = torch._C._set_throw_on_mutable_data_ptr
forbid_memory_access = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)  # CUDA builds only
storage_handle, use_count = operator.attrgetter("_cdata"), operator.methodcaller("_use_count")


def storage_use_count(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def version(tensor: torch.Tensor) -> int:
    """Counts the writes to a tensor and its views. It raises for one that was made in inference mode."""
    return tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def local_part(tensor: Any) -> Any:
    """Returns this rank's shard of a DTensor, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Tells whether FSDP2 shards the module's parameters, be it for this module or for one around it."""
    return getattr(module, "_is_fsdp_managed_module", False)


EXTENSION_PATH = torch._C.__file__

# Modules. These dicts are the module's own, so a write to one calls no hook and checks no type.
own_parameters: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
own_children: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
Convolution = nn.modules.conv._ConvNd
COMPILED_CHILD = "_orig_mod"  # what the module that `torch.compile` returns calls the one that it was given


def unwrap_compiled(model: Any) -> Any:
    return model._modules.get(COMPILED_CHILD, model) if isinstance(model, nn.Module) else model


def copy_with(module: nn.Module, parameters: dict, buffers: dict, children: dict) -> nn.Module:
    """Returns a shallow copy of a module that holds these in place of its own."""
    duplicate, not_saved = copy.copy(module), set(module._non_persistent_buffers_set)
    vars(duplicate).update(
        _parameters=parameters, _buffers=buffers, _modules=children, _non_persistent_buffers_set=not_saved
    )
    return duplicate


def _places_of_hook(module: nn.Module, function: Callable[..., Any]) -> list[tuple[dict[int, Any], int]]:
    tables: tuple[dict[int, Any], ...] = (
        module._forward_pre_hooks,
        module._state_dict_hooks,
        module._load_state_dict_pre_hooks,  # torch wraps these
        module._load_state_dict_post_hooks,
    )
    return [(table, key) for table in tables for key, hook in table.items() if getattr(hook, "hook", hook) is function]


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Returns the hooks that run before and after the module's forward, with those that all modules share."""
    shared = torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks
    return [hook for table in (module._forward_pre_hooks, module._forward_hooks, *shared) for hook in table.values()]


def forget_cublas_workspaces() -> None:
    """Frees the scratch memory that cuBLAS keeps for each stream. A stream's next product allocates its own anew."""
    torch._C._cuda_clearCublasWorkspaces()


def recompile_limit(limit: int) -> Any:
    """Returns a context in which Dynamo compiles so many forms of one function."""
    return torch._dynamo.config.patch(recompile_limit=limit)


def has_hook(module: nn.Module, function: Callable[..., Any]) -> bool:
    return bool(_places_of_hook(module, function))


def remove_hook(module: nn.Module, function: Callable[..., Any]) -> None:
    """Needs no handle, which would not follow the module into its copies."""
    for table, key in _places_of_hook(module, function):
        del table[key]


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
    lambda: (
        torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch)
        or torch._C._is_tracing()
        or profiler._is_profiler_enabled
    )
)
may_escape_tensor_check = _true_if_missing(
    lambda: torch._C._len_torch_dispatch_stack() or profiler._is_profiler_enabled or forward_ad._current_level >= 0
)
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream)
_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
empty_on_current_gpu = getattr(_guards, "_empty_strided_cuda", None)  # takes a shape, strides and a dtype


def tensor_check(*tensors: torch.Tensor) -> Callable[..., bool] | None:
    """Returns a quick test of whether other tensors have these types, shapes, strides, dtypes, devices and keys.

    The keys include the thread's own, and so change under autocast, tracers and torch.func, but not under every mode.
    """
    try:
        return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[union-attr]
    except (AttributeError, TypeError):
        return None


def never_a_compiled_frame(function: Any) -> Any:
    """Makes Dynamo leave a function and its callees alone if eager code calls it. A trace still inlines it."""
    with contextlib.suppress(AttributeError, TypeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


# Importing these takes seconds, so each is found when it is first asked for. It is None if torch lacks it.
_COMPILER_NAMES = {
    "CompilerError": "torch._dynamo.exc:TorchDynamoException",
    "RecompileLimitError": "torch._dynamo.exc:FailOnRecompileLimitHit",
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
