"""From dense tensors to fp8."""

import math

import torch
from torch import Tensor

from float8 import ops
from float8.recipe import Recipe, block_of, format_of
from float8.tensor.base import Float8Tensor, require_dense_dtype
from float8.tensor.wrapper import Wrapper, is_tracing


def quantize(
    tensor: Tensor,
    recipe: Recipe = Recipe(),  # noqa: B008
    *,
    amax_min: float | None = None,
    amax_max: float | None = None,
    input_scale: float | Tensor | None = None,
    rounding: str = "nearest",
    seed: int | None = None,
) -> Float8Tensor:
    """Quantizes a weight [N, K], or stacked experts [E, N, K]. NaN or inf in it is a ValueError.

    Args:
        amax_min, amax_max: bounds on the largest magnitude from which each scale is chosen. Values beyond
            `amax_max` are clipped. The bounds are not stored.
        input_scale: for `activations="static"`: activations are divided by it. Experts may each have their own.
        rounding: "nearest" or "stochastic".
        seed: for stochastic rounding. None follows `torch.manual_seed`.
    """
    check_options(recipe, rounding, seed)
    if not isinstance(tensor, Tensor) or tensor.ndim < 2:
        found = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ValueError(f"quantize takes a weight [N, K] or stacked experts [E, N, K], not {found}")
    require_dense_dtype(tensor.dtype)
    lower, upper = 0.0 if amax_min is None else amax_min, math.inf if amax_max is None else amax_max
    if not (0 <= lower <= upper and upper > 0 and lower < math.inf):
        raise ValueError(f"bounds need 0 <= amax_min <= amax_max and 0 < amax_max, not {amax_min} and {amax_max}")
    if input_scale is not None:
        input_scale = checked_input_scale(input_scale, tensor)

    values = tensor.dequantize(torch.float32) if isinstance(tensor, Wrapper) else tensor.detach()
    key = ops.seed_tensor(seed, tensor.device) if rounding == "stochastic" else None
    qdata, scale = ops.quantize(values, recipe.dtype, *block_of(recipe), amax_min, amax_max, None, key)
    return Float8Tensor(qdata, scale, recipe, tensor.dtype, input_scale)


def check_options(recipe: Recipe, rounding: str, seed: int | None) -> None:
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe must be a float8.Recipe, not {recipe!r}")
    if rounding not in ("nearest", "stochastic"):
        raise ValueError(f"rounding must be 'nearest' or 'stochastic', not {rounding!r}")
    if seed is not None and rounding == "nearest":
        raise ValueError("a seed has no effect without rounding='stochastic'")


def checked_input_scale(input_scale: float | Tensor, weight: Tensor, name: str = "the weight") -> Tensor:
    scale = torch.as_tensor(input_scale, dtype=torch.float32).detach()
    if scale.numel() not in (1, math.prod(weight.shape[:-2])):
        raise ValueError(f"the input scale of {name} needs one element, or one for each expert, not {scale.numel()}")
    if not (is_tracing() or scale.is_meta or ((scale > 0) & scale.isfinite()).all()):
        raise ValueError(f"the input scale of {name} must be positive and finite, not {scale.tolist()}")
    return scale.to(weight.device)


def stochastic_round(x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, *, seed: int | None = None) -> Tensor:
    """Rounds each value to one of its two fp8 neighbours, so that the expected result is the value. No scale is used.

    Values beyond the format's range saturate, inf included; NaN stays NaN. The bytes depend only on the seed and on
    each element's row-major index and value. `seed=None` follows `torch.manual_seed`.
    """
    format_of(dtype)
    require_dense_dtype(x.dtype)
    return ops.stochastic_round(x.detach(), dtype, ops.seed_tensor(seed, x.device))
