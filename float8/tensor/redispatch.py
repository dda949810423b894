"""Running torch's own kernels from inside a handler, so that they do what they would for dense tensors.

torch calls a handler with every earlier stage of its dispatcher turned off, and kernels count on some of them.
"""

from collections.abc import Sequence
from typing import Any

import torch

from float8._compat import _torch
from float8._compat._torch import DispatchKey

_LAZY_VIEWS = (DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor)
_AUTOCAST = [key for name, key in DispatchKey.__members__.items() if name.startswith("Autocast")]  # type: ignore[attr-defined]


def is_composite(op: Any) -> bool:
    """Tells whether torch computes the op from other ops. Such ops reach a handler whole only in inference mode."""
    # `op.has_kernel_for_dispatch_key` also counts the compiler's decompositions, which the dispatcher cannot call.
    return _has_kernel(op, DispatchKey.CompositeImplicitAutograd)


def run_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    if op.is_view:  # computes nothing, and `w.T` has to be quick
        return _torch.run_kernel(op, DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    with torch.overrides.enable_reentrant_dispatch():
        excluded_by_caller = _torch.excluded_keys()
    # Autocast goes on to the inner ops only if it has no rule for the whole.
    autocast = [key for key in _AUTOCAST if not excluded_by_caller.has(key) and not _has_kernel(op, key)]
    with keys_enabled([*_LAZY_VIEWS, *autocast]):
        return _torch.run_kernel(op, DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def lazy_views_resolved() -> Any:
    """Resolves lazy conjugates and negations, without which such a kernel would go on with unchanged values."""
    return keys_enabled(_LAZY_VIEWS)


def keys_enabled(keys: Sequence[DispatchKey]) -> Any:
    excluded = _torch.excluded_keys()
    for key in keys:
        excluded = excluded.remove(key)
    return _torch.ForceDispatchKeyGuard(_torch.included_keys(), excluded)


def _has_kernel(op: Any, key: DispatchKey) -> bool:
    return _torch.has_kernel(op.name(), key)
