"""A wrapper's storage is a null pointer. Code that follows it, past every handler, should raise and not crash."""

import torch
from torch import Tensor

from float8._compat import _torch

NO_MEMORY = (
    "a Float8Tensor has no dense memory. Save it with float8.save, and open that with float8.from_pretrained or "
    "float8.load_. Give accelerate's save_state safe_serialization=False. To run it from disk, open it with "
    "mmap=True. Make it a parameter with nn.Parameter(w), not by assigning it to a plain tensor's .data"
)
_resize_storage = torch.ops.inductor.resize_storage_bytes_.default


def guard_storage(tensor: Tensor) -> None:
    with _torch.DisableTorchFunction():
        if _torch.forbid_memory_access is not None:
            _torch.forbid_memory_access(_torch.storage_handle(tensor.untyped_storage()), NO_MEMORY)
            return
        if tensor.is_cpu:
            # Allocating it anew makes it a meta storage, which whatever copies storages, as jit.save does, refuses.
            with _torch.DisableTorchDispatch():
                _resize_storage(tensor, tensor.untyped_storage().nbytes())
        _torch.throw_on_mutable_data_ptr(tensor)
