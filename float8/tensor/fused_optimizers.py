"""The steps of torch's fused optimizers, which take all parameters and their states in one call."""

import functools
from typing import Any

import torch
from torch import Tensor

from float8.tensor.wrapper import OPERATORS, Wrapper
from float8.tensor.writes import one_at_a_time

aten = torch.ops.aten


def _step(op: Any, *lists: list[Tensor], **options: Any) -> None:
    for own in one_at_a_time(lists):
        (parameter,) = own[0]
        if not isinstance(parameter, Wrapper):
            op(*own, **options)
            continue
        # The kernel needs one dtype and one layout, and a step in 16 bits would lose a small update.
        old = parameter.dequantize(torch.float32)
        new, states = old.clone(), [[tensor.float().contiguous() for tensor in tensors] for tensors in own[1:]]
        op([new], *states, **options)
        parameter.add_(new.sub_(old))
        for tensors, widened in zip(own[1:], states, strict=True):
            for tensor, values in zip(tensors, widened, strict=True):
                tensor.copy_(values)


for _packet in (aten._fused_adam_, aten._fused_adamw_, aten._fused_sgd_, aten._fused_adagrad_):
    for _op in (_packet.default, _packet.tensor_lr):
        OPERATORS[_op] = functools.partial(_step, _op)
