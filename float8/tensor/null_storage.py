"""A wrapper's storage is a null pointer. Code that follows it, past every handler, should raise and not crash."""

import torch
from torch import Tensor

NO_MEMORY = (
    "a Float8Tensor has no dense memory. Save it with float8.save, and open that with float8.from_pretrained or "
    "float8.load_. Make it a parameter with nn.Parameter(w), not by assigning it to a plain tensor's .data"
)
_forbid_memory_access = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)  # CUDA builds only
_resize_storage = torch.ops.inductor.resize_storage_bytes_.default


def guard_storage(tensor: Tensor) -> None:
    with torch._C.DisableTorchFunction():
        if _forbid_memory_access is not None:
            _forbid_memory_access(tensor.untyped_storage()._cdata, NO_MEMORY)
            return
        if tensor.is_cpu:
            # Allocating it anew makes it a meta storage, which whatever copies storages, as jit.save does, refuses.
            with torch._C._DisableTorchDispatch():
                _resize_storage(tensor, tensor.untyped_storage().nbytes())
        torch._C._set_throw_on_mutable_data_ptr(tensor)
