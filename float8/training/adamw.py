"""`AdamW`: its arguments, its state, and what all parameters of a step share."""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from float8._compat import _torch
from float8._compat._torch import local_part
from float8.reference.adamw import LARGEST_RATIO, STATE_BYTES, Coefficients
from float8.training import parameter_step

# Each is a uint8 tensor in the parameter's shape, which every backend sends and every tool knows how to shard.
_BYTES = tuple(f"byte_{index}" for index in range(STATE_BYTES))
_SCALARS = "step", "seed"
_REFUSED = {
    "amsgrad": "its largest second moment would be a third one to keep",
    "differentiable": "a step that is rounded has no derivative",
}


class AdamW(torch.optim.Optimizer):
    """torch's AdamW for any mixture of fp8 and dense parameters, with three bytes of state for each value.

    The state holds both moments, and the part of each update that is too small for its weight. If any gradient holds
    NaN or inf, the whole step is skipped on every rank. Nothing waits for the device, and rounding depends only on
    the state, so replicas stay equal and a resumed run repeats an unbroken one.

    `amsgrad` and `differentiable` raise. `foreach`, `fused` and `capturable` change nothing.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults | {"amsgrad": amsgrad, "differentiable": differentiable})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        options = self.defaults | param_group
        _check_options(options)
        if isinstance(options["lr"], Tensor) and options["lr"].numel() != 1:
            raise ValueError(f"lr must have one element, not {options['lr'].numel()}")
        if not 0 <= options["lr"] < math.inf:
            raise ValueError(f"lr must be finite and not negative, not {options['lr']}")
        super().add_param_group(param_group)

    @_torch.never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step, and returns the loss of the closure if there is one."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._step()
        return loss

    def _step(self) -> None:
        # Whatever raises does so before anything is written.
        grads, rates, batches, position = {}, [], [], 0
        for group in self.param_groups:
            _check_options(group)
            if isinstance(lr := group["lr"], Tensor):
                rates.append(lr.float())  # reading it could wait for the device
            elif not math.isfinite(lr):
                raise ValueError(f"lr must be finite, not {lr}")
            by_device = collections.defaultdict(list)
            for parameter in group["params"]:
                position += 1
                if parameter in grads:
                    raise ValueError(
                        "float8.AdamW was given a parameter twice, which would double its steps. "
                        "List a tied weight once, as model.parameters() does"
                    )
                if parameter.grad is not None:
                    parameter_step.check(parameter)
                    grads[parameter] = parameter_step.local_gradient(parameter)
                    by_device[grads[parameter].device].append((parameter, position))
            batches += [(group, device, members) for device, members in by_device.items()]
        if not grads:
            return

        is_finite = _are_finite([*grads.values(), *rates], list(grads))
        for group, device, members in batches:
            states = [self._state_of(parameter, position, device) for parameter, position in members]
            is_taken, steps = is_finite.to(device), [state["step"] for state in states]
            counts = torch.stack(steps) + 1
            seeds = torch.stack([state["seed"] for state in states]) + counts
            rows = zip(members, states, _coefficients(group, counts, is_taken), seeds, strict=True)
            for (parameter, _), state, coefficients, seed in rows:
                planes = [local_part(state[key]) for key in _BYTES]
                parameter_step.take(local_part(parameter), grads[parameter], planes, coefficients, seed)
            _torch.foreach_add_(steps, [is_taken.long()] * len(steps))
        torch.autograd.graph.increment_version(list(grads))  # a kernel's writes are hidden from autograd

    def _state_of(self, parameter: Tensor, position: int, device: torch.device) -> dict[str, Tensor]:
        state = self.state[parameter]
        if not state:
            state.update(_zero_state(parameter))
            state["seed"].fill_(position << 32)  # with the step added, no two draws of an optimizer share a seed
            parameter_step.draw_remainders(local_part(state[_BYTES[0]]), state["seed"])
        elif local_part(state[_BYTES[0]]).device != device or state["step"].device != device:  # the model has moved
            state.update(_placed_like(parameter, state))
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads what `state_dict` gave, bit for bit. torch's own method would cast it to the parameters' dtypes."""
        loaded = {}

        def take_states(optimizer: Any, given: dict[str, Any]) -> dict[str, Any]:
            keys = [key for group in given["param_groups"] for key in group["params"]]
            parameters = [parameter for group in self.param_groups for parameter in group["params"]]
            if len(keys) == len(parameters):  # or else torch raises
                for key, parameter in zip(keys, parameters, strict=True):
                    if state := given["state"].get(key):
                        _check_state(key, state, parameter)
                        loaded[parameter] = state
            for group in given["param_groups"]:
                _check_options(group)
            return given | {"state": {}}

        def put_states(optimizer: Any) -> None:
            self.state.update({parameter: _placed_like(parameter, state) for parameter, state in loaded.items()})

        # These run between the user's own hooks, which so see what they would see with torch's optimizers.
        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(put_states, prepend=True),
        ):
            super().load_state_dict(state_dict)


def _largest_ratio(beta1: float, beta2: float) -> float:
    """Returns the bound that Cauchy-Schwarz gives for the first moment over the second one's root."""
    return (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2)) if beta1**2 < beta2 else math.inf


def _check_options(group: dict[str, Any]) -> None:
    for name, reason in _REFUSED.items():
        if group.get(name):
            raise ValueError(f"float8.AdamW does not take {name}=True, since {reason}. Use torch.optim.AdamW")
    if not group.get("decoupled_weight_decay", True):
        raise ValueError("float8.AdamW does not take decoupled_weight_decay=False. Use torch.optim.Adam")
    for name in ("eps", "weight_decay"):
        if not 0 <= group[name] < math.inf:
            raise ValueError(f"{name} must be finite and not negative, not {group[name]}")
    betas = tuple(map(float, group["betas"]))
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers from 0 up to but not including 1, not {betas}")
    if _largest_ratio(*betas) > LARGEST_RATIO:
        raise ValueError(
            f"betas={betas} let the first moment exceed {LARGEST_RATIO:g} times the second one's root, which "
            "float8.AdamW's state cannot hold. Choose a beta2 above beta1 squared and further from 1, "
            "or use torch.optim.AdamW"
        )


def _check_state(key: Any, state: dict[str, Any], parameter: Tensor) -> None:
    if set(state) != {*_BYTES, *_SCALARS}:
        raise ValueError(
            f"the state of parameter {key!r} holds {', '.join(map(str, state))}, so float8.AdamW did not save it. "
            "Resume with the optimizer that did"
        )
    for name, value in state.items():
        shape, dtype = (parameter.shape, torch.uint8) if name in _BYTES else (torch.Size(), torch.int64)
        if (value.shape, value.dtype) != (shape, dtype):
            raise ValueError(
                f"{name} of parameter {key!r} must be {list(shape)} of {dtype}, "
                f"but is {list(value.shape)} of {value.dtype}"
            )


def _zero_state(parameter: Tensor) -> dict[str, Tensor]:
    device = local_part(parameter).device
    scalars = {key: torch.zeros((), dtype=torch.int64, device=device) for key in _SCALARS}
    return scalars | {key: torch.zeros_like(parameter, dtype=torch.uint8) for key in _BYTES}


@torch.no_grad()
def _placed_like(parameter: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns a copy of the state with the parameter's device, strides and shards."""
    return {key: value.copy_(state[key]) for key, value in _zero_state(parameter).items()}


def _are_finite(tensors: list[Tensor], parameters: list[Tensor]) -> Tensor:
    """Tells whether the tensors and their squares are finite, on every rank that holds a shard of a parameter."""
    by_kind = collections.defaultdict(list)
    for tensor in tensors:
        by_kind[tensor.device, tensor.dtype].append(tensor)
    norms = [torch.stack(_torch.foreach_norm(each, 2, dtype=torch.float32)) for each in by_kind.values()]
    has_fault = (~torch.cat([each.to(norms[0].device) for each in norms]).square().isfinite()).sum()
    for mesh in dict.fromkeys(each.device_mesh for each in parameters if hasattr(each, "device_mesh")):
        has_fault = has_fault.to(mesh.device_type)
        for group in mesh.get_all_groups():
            torch.distributed.all_reduce(has_fault, torch.distributed.ReduceOp.MAX, group)
    return has_fault == 0


def _coefficients(group: dict[str, Any], counts: Tensor, is_taken: Tensor) -> Sequence[Tensor]:
    """Returns the coefficients of each parameter, whose step has this count. It works them out on the device."""
    beta1, beta2 = map(float, group["betas"])
    lr = group["lr"].to(counts.device, torch.float32).reshape(()) if isinstance(group["lr"], Tensor) else group["lr"]

    def correction(beta: float) -> Tensor:  # 1 - beta ** counts, which float32 would round badly
        return -torch.expm1(counts.float() * (math.log(beta) if beta else -math.inf))

    root = correction(beta2).sqrt()
    ones = torch.ones_like(root)
    coefficients = Coefficients(
        is_taken=ones * is_taken,
        beta1=ones * beta1,
        gradient_share=ones * (beta1 - 1 if group["maximize"] else 1 - beta1),
        beta2=ones * beta2,
        square_share=ones * (1 - beta2),
        eps=root * group["eps"],
        step_size=root / correction(beta1) * lr,
        decay=ones * (lr * group["weight_decay"]),
    )
    return torch.stack(coefficients, dim=1).unbind()
