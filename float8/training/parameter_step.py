"""Brings one parameter, whatever its layout, to the operation that takes AdamW's step."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from float8 import reference
from float8._compat._torch import local_part
from float8.kernels.adamw import ADAMW
from float8.kernels.adamw.problem import AdamWStep
from float8.recipe import FORMATS, WHOLE, block_of, count_blocks
from float8.reference import adamw, stochastic
from float8.tensor.base import UNCUT, Float8Tensor
from float8.tensor.wrapper import Wrapper
from float8.tensor.writes import is_expanded, note_write, refuse_if_read_only

_PATTERN_LENGTH = 65521  # a prime, so that rows do not repeat each other


def check(parameter: Tensor) -> None:
    """Raises if a parameter that has a gradient cannot take a step."""
    weight = local_part(parameter)
    if isinstance(weight, Float8Tensor):
        refuse_if_read_only(weight)
    elif weight.dtype in FORMATS or weight.dtype not in adamw.WEIGHT_DTYPES:
        raise TypeError(
            f"float8.AdamW takes Float8Tensors, bfloat16, float16 and float32, not a parameter of {weight.dtype}. "
            "Give that one to torch.optim.AdamW"
        )
    elif type(weight) not in (Tensor, torch.nn.Parameter) and not weight.data_ptr():
        raise TypeError(f"float8.AdamW cannot write to a {type(weight).__name__}. Give that one to torch.optim.AdamW")
    parts = [weight._qdata, weight._scale] if isinstance(weight, Float8Tensor) else [weight]
    if any(map(is_expanded, parts)):
        raise ValueError("float8.AdamW cannot step a parameter whose values or scales share memory. Clone it first")
    if parameter.grad is not None and parameter.grad.layout != torch.strided:
        raise TypeError("float8.AdamW does not take sparse gradients. Give that parameter to torch.optim.SparseAdam")


def local_gradient(parameter: Tensor) -> Tensor:
    """Returns the dense gradient of this rank's part of the parameter."""
    grad = parameter.grad
    if hasattr(parameter, "placements") and grad.placements != parameter.placements:  # type: ignore[union-attr]
        grad = grad.redistribute(placements=parameter.placements).to_local()  # type: ignore[union-attr]
        grad = grad.wait() if hasattr(grad, "wait") else grad
    local = local_part(grad)
    local = local.dequantize() if isinstance(local, Wrapper) else local
    return local.float() if local.dtype == torch.float64 else local


def draw_remainders(low_bytes: Tensor, seed: Tensor) -> None:
    """Starts each value at a random place between its neighbours, as the values of an unrounded weight lie.

    From the middle, no value would change until its updates added up to half the gap, which at a small rate is never.
    """
    count = low_bytes.numel()
    pattern = stochastic.random_bits(seed, 0, min(count, _PATTERN_LENGTH)) % 2**adamw.REMAINDER_BITS
    repeated = pattern.to(torch.uint8).repeat(count_blocks(count, _PATTERN_LENGTH))
    low_bytes.copy_(repeated[:count].view(low_bytes.shape))


def take(weight: Tensor, grad: Tensor, state: Sequence[Tensor], coefficients: Tensor, seed: Tensor) -> None:
    """Takes a step in place. `grad` and `state` have the shape that the weight shows."""
    if not grad.numel():
        return
    if not isinstance(weight, Float8Tensor):
        _run(AdamWStep(weight, None, (WHOLE, WHOLE), grad, tuple(state), coefficients, seed))
        return

    def as_stored(tensor: Tensor) -> Tensor:
        return weight._oriented(tensor.flatten(1) if weight._layout.columns else tensor)

    if weight._layout.window == UNCUT:
        qdata, scale = weight._qdata, weight._scale
    else:
        _make_room_in_shared_blocks(weight, adamw.Coefficients(*coefficients.unbind()))
        qdata, scale = weight._shown(weight._qdata), weight._regridded(weight._block).clone()
    stored_state = tuple(as_stored(plane) for plane in state)
    _run(AdamWStep(qdata, scale, weight._block, as_stored(grad), stored_state, coefficients, seed))
    for plane, stored in zip(state, stored_state, strict=True):
        if stored.data_ptr() != plane.data_ptr():  # flattening has copied a channels-last tensor
            plane.copy_(stored.view(plane.shape))
    note_write(weight)


def _run(call: AdamWStep) -> None:
    """Runs the operation, on copies of any tensors that are not contiguous."""
    results = ADAMW(
        call._replace(
            weight=call.weight.contiguous(),
            scale=None if call.scale is None else call.scale.contiguous(),
            grad=call.grad.contiguous(),
            state=tuple(plane.contiguous() for plane in call.state),
        )
    )
    for target, result in zip((call.weight, call.scale, *call.state), results, strict=True):
        if target is not result:
            target.copy_(result)


def _make_room_in_shared_blocks(w: Float8Tensor, numbers: adamw.Coefficients) -> None:
    """Grows the scales of a slice through blocks, such as a short last shard, with the values around it in mind.

    The step must then find room enough, since it has only a copy of the scales. A scale that is fitted to a block of
    zeros may round down, so this asks for twice the step.
    """
    block = block_of(w._layout.recipe)
    for index in itertools.product(*map(range, w._qdata.shape[:-2])):
        qdata, scale = w._qdata[index], w._scale[index]
        roomy = adamw.scale_with_room(qdata, scale, block, 2 * numbers.step_size).where(numbers.is_taken != 0, scale)
        growth = (roomy / scale).where(roomy != scale, 1.0)
        qdata.copy_(reference.encode(qdata, growth, block, qdata.dtype))
        scale.copy_(roomy)
