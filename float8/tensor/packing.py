"""A Float8Tensor's data and scales as one row of bytes, for code that can store only one plain tensor for each."""

import torch
from torch import Tensor

from float8.tensor.base import Float8Tensor, wrap
from float8.tensor.strides import strides_of_copy


def packed_size(w: Float8Tensor) -> int:
    return sum(part.nbytes for part in w._without_window()._inner_tensors())


def pack(w: Float8Tensor) -> Tensor:
    # A lone scale counts as contiguous with any stride, but can be viewed as bytes only with a stride of one.
    rows = (part.contiguous().as_strided((part.numel(),), (1,)) for part in w._without_window()._inner_tensors())
    return torch.cat([row.view(torch.uint8) for row in rows])


def unpack(packed: Tensor, like: Float8Tensor) -> Float8Tensor:
    """A tensor with the shape and recipe of `like`, whose data is a view of these bytes."""
    whole = like._without_window()
    old_data, *old_scales = parts = whole._inner_tensors()
    if (packed.dtype, packed.shape) != (torch.uint8, (packed_size(whole),)):
        raise ValueError(
            f"what is stored for {like} is {list(packed.shape)} of {packed.dtype}, so it belongs to another model or "
            "recipe. diffusers reuses the files that it finds in offload_to_disk_path: give it an empty folder"
        )
    data, *scale_bytes = packed.split([part.nbytes for part in parts])
    # The copies are aligned, as float32 has to be.
    scales = [new.clone().view(torch.float32).view(old.shape) for new, old in zip(scale_bytes, old_scales, strict=True)]
    qdata, input_scale = data.view(old_data.dtype).view(old_data.shape), scales[1] if len(scales) > 1 else None
    return wrap(qdata, scales[0], input_scale, whole._layout, strides=strides_of_copy(like))
