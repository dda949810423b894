"""Tries a model's step once, with no cache behind it, to learn whether a CUDA graph could hold it."""

from typing import Any

import torch
from torch import Tensor

from float8._compat._torch import TorchDispatchMode, tree_leaves
from float8.generation.refusals import Unsupported
from float8.generation.step import Step, stand_in_for
from float8.tensor import Float8Tensor

aten = torch.ops.aten
_ROOM = 64


class _Capturable(TorchDispatchMode):
    """Stops the ops that a graph cannot repeat. A capture that fails would leave torch's random numbers unusable."""

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if op is aten.index.Tensor:
            waits = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        elif op is aten._grouped_mm.default:
            waits = _reads_offsets_on_the_host(args[1])
        else:
            waits = not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(op.tags)
        if waits:
            raise Unsupported(f"the model's step waits for the GPU, in {op}")
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Unsupported(f"the model's step draws random numbers, in {op}. Call model.eval()")
        result = op(*args, **kwargs or {})
        tensors = [each for each in tree_leaves((args, result)) if isinstance(each, Tensor)]
        # A scalar on the CPU is only an argument, unless it is copied.
        is_copy = op in (aten._to_copy.default, aten.copy_.default)
        devices = {each.device for each in tensors if each.ndim or not each.is_cpu or is_copy}
        if len(devices) > 1 or (op is aten.lift_fresh.default and not result.is_cpu):
            raise Unsupported(f"the model's step copies between the CPU and the GPU, in {op}")
        return result


def _reads_offsets_on_the_host(experts: Tensor) -> bool:
    """torch has a kernel for a grouped product only in bfloat16, and only on some GPUs."""
    if not experts.is_cuda or isinstance(experts, Float8Tensor):
        return False
    return experts.dtype != torch.bfloat16 or torch.cuda.get_device_capability(experts.device)[0] not in (9, 10)


def try_step(model: Any, batch: int, cache_name: str, layer_count: int) -> None:
    """Raises Unsupported if the step fails in any way. A fault that is not ours comes up again in `model.generate`."""

    def attend(index: int, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        return query.new_zeros(*query.shape[:2], value.shape[-1])

    step = Step(batch, _ROOM, model.device)
    try:
        with _Capturable():
            step.forward(stand_in_for(model), cache_name, layer_count, attend)
    except (Unsupported, torch.OutOfMemoryError):
        raise
    except Exception as error:  # noqa: BLE001 - a sealed tensor can fail in any way
        cause = str(error).partition("\n")[0]
        raise Unsupported(f"the model handles its cache or its masks by itself ({cause})") from None
