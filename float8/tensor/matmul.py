"""Products with an fp8 weight. They all end in `ops.linear`, or in a form of it for compiled inference."""

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad, profiler
from torch.nn import Parameter

from float8 import ops
from float8.kernels import fused, siblings, table
from float8.tensor.base import Float8Tensor
from float8.tensor.wrapper import FINGERPRINT, FUNCTIONS, OPERATORS, Wrapper, handles

aten = torch.ops.aten


def linear_operands(w: Float8Tensor) -> tuple[Tensor, Tensor, Tensor | None, tuple]:
    """What `ops.linear` needs for `x @ w.mT`: qdata, scale, input_scale and the options that follow them."""
    block, recipe = w._block, w._layout.recipe
    qdata, scale = w._shown(w._qdata), w._regridded(block)
    if w._layout.transposed:
        # This sums over the weight's outputs, as a gradient does. The recipe's activations are its inputs.
        return qdata.mT, scale.mT, None, (block[1], block[0], "none", False, None)
    return qdata, scale, w._input_scale, (*block, recipe.activations, recipe.fast_accumulation, recipe.activation_cap)


def _autocast(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    eligible = tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if eligible else tensor  # type: ignore[union-attr]


def _require_dtype(x: Tensor, dtype: torch.dtype) -> None:
    if x.dtype != dtype:
        raise RuntimeError(f"the input is {x.dtype} but the weight is {dtype}; cast one of them, or use autocast")


def _cast_inputs(x: Tensor, w: Float8Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Does autocast's work, but without its copy of the weight, whose dtype is only a label."""
    if torch.is_autocast_enabled(device_type := "cpu" if x.is_meta else x.device.type):
        dtype = torch.get_autocast_dtype(device_type)
        return _autocast(x, dtype), _autocast(bias, dtype)
    _require_dtype(x, w._layout.dtype)
    return x, bias


def _is_unobserved(x: Tensor, qdata: Tensor, bias: Tensor | None) -> bool:
    """Whether the dispatcher would only call the op's own function. The trip through it costs more than a launch."""
    return (
        type(x) is type(qdata) is Tensor
        and not (x.is_meta or x.is_neg())
        and (bias is None or (type(bias) in (Tensor, Parameter) and not bias.is_neg()))
        and not (torch._C._len_torch_dispatch_stack() or torch._C._is_tracing() or profiler._is_profiler_enabled)
    )


@handles(FUNCTIONS, F.linear)
def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    if type(weight) is not Float8Tensor or isinstance(input, Wrapper) or weight._qdata.ndim != 2:
        return NotImplemented
    if bias is not None and (bias.ndim != 1 or bias.shape[0] == 1 or isinstance(bias, Wrapper)):
        return NotImplemented
    if input.is_nested and input.layout == torch.strided:
        return F.linear(input, weight.dequantize(), bias)
    tracks_gradients = torch.is_grad_enabled()
    is_transformed = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    if (tracks_gradients and weight.requires_grad) or is_transformed:
        return NotImplemented  # only torch's own formulas give the weight a gradient, carry a tangent or batch
    if torch._C._is_any_autocast_enabled() or input.dtype != weight._layout.dtype:
        input, bias = _cast_inputs(input, weight, bias)
    qdata, scale, input_scale, options = linear_operands(weight)
    if tracks_gradients and (input.requires_grad or (bias is not None and bias.requires_grad)):
        return ops.linear(input, qdata, scale, bias, input_scale, *options)
    if _is_unobserved(input, qdata, bias):
        return ops.run_linear(input, qdata, scale, bias, input_scale, *options)
    if is_fake(qdata) and not torch.compiler.is_exporting():
        return _compiled_linear(input, qdata, scale, bias, input_scale, options)
    return ops.linear(input, qdata, scale, bias, input_scale, *options)


def _compiled_linear(
    x: Tensor, qdata: Tensor, scale: Tensor, bias: Tensor | None, input_scale: Tensor | None, options: tuple
) -> Tensor:
    """`ops.linear` with no gradient, in the form that Inductor can make the most of."""
    block_rows, block_columns, activations, fast_accumulation, cap = options
    if fused.pays(x, qdata, block_columns, activations, cap):
        return ops.quantized_linear(*fused.quantize_rows(x), qdata, scale, bias, block_rows, fast_accumulation)
    if siblings.may_share(x, activations):
        importlib.import_module("float8.compile.inductor")
        return ops.sibling_linears(x, [qdata], [scale], [bias], *options, FINGERPRINT)[0]
    return ops.linear(x, qdata, scale, bias, input_scale, *options)


@handles(FUNCTIONS, torch.matmul, Tensor.matmul, Tensor.__matmul__)
def _matmul(input: Any, other: Any, **out: Any) -> Any:
    """Skips torch's decomposition, which for some strides repeats the weight for every entry of a batch."""
    if out or not isinstance(input, Tensor) or type(other) is not Float8Tensor or other._qdata.ndim != 2:
        return NotImplemented
    return _linear(input, other.t())


def _product(x: Tensor, w: Float8Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ w.mT + bias` below autograd."""
    _require_dtype(x, w.dtype)
    qdata, scale, input_scale, options = linear_operands(w)
    # torch's formulas for a gradient arrive here too. A recomputed forward pass has gradients enabled.
    if torch._C._current_autograd_node() is not None and not torch.is_grad_enabled():
        input_scale, options = None, (*options[:2], "none", False, None)
    if qdata.ndim == 3 and len(x) == len(qdata) > 0 and qdata.stride(0) == 0:  # one weight, broadcast
        qdata, scale, input_scale = qdata[0], scale[0], None if input_scale is None else input_scale[0]
    return ops.linear(x, qdata, scale, bias, input_scale, *options)


def _multiply(left: Any, right: Any, ndim: int, bias: Tensor | None = None) -> Any:
    if left.ndim != ndim or right.ndim != ndim:
        return NotImplemented
    if isinstance(right, Float8Tensor):
        return _product(left.dequantize() if isinstance(left, Wrapper) else left, right.mT, bias)  # type: ignore[arg-type]
    if isinstance(left, Float8Tensor) and bias is None:
        return _product((right.dequantize() if isinstance(right, Wrapper) else right).mT, left).mT.contiguous()
    return NotImplemented


@handles(OPERATORS, aten.mm.default)
def _mm(left: Tensor, right: Tensor) -> Any:
    return _multiply(left, right, 2)


@handles(OPERATORS, aten.bmm.default)
def _bmm(left: Tensor, right: Tensor) -> Any:
    return _multiply(left, right, 3)


@handles(OPERATORS, aten.mv.default)
def _mv(w: Tensor, vector: Tensor) -> Any:
    fits = isinstance(w, Float8Tensor) and w.ndim == 2 and vector.ndim == 1 and not isinstance(vector, Wrapper)
    return _product(vector, w) if fits else NotImplemented  # type: ignore[arg-type]


@handles(OPERATORS, aten.addmm.default)
def _addmm(addend: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    addend = addend.dequantize() if isinstance(addend, Wrapper) else addend
    if beta == 1 and alpha == 1 and addend.shape == right.shape[1:] and isinstance(right, Float8Tensor):
        return _multiply(left, right, 2, addend)
    product = _multiply(left, right, 2)
    if product is NotImplemented:
        return NotImplemented
    _require_dtype(addend, product.dtype)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product.add(addend.expand_as(product), alpha=beta)


@handles(FUNCTIONS, torch.addmm, Tensor.addmm)
def _addmm_with_bias(*args: Any, **kwargs: Any) -> Any:
    """The call that transformers' Conv1D makes, kept from autocast's copy of the weight."""
    if kwargs or len(args) != 3 or type(args[2]) is not Float8Tensor or args[1].ndim != 2 or args[2]._qdata.ndim != 2:
        return NotImplemented
    return _linear(args[1], args[2].t(), args[0])


class Explanation:
    """The kernel that a product takes, and why each other one does not run."""

    def __init__(self, kernel: str, refusals: dict[str, str | None]) -> None:
        self.kernel = kernel
        self.refusals = {name: reason for name, reason in refusals.items() if reason is not None}
        self._names = list(refusals)

    def __repr__(self) -> str:
        def verdict(name: str) -> str:
            return "runs" if name == self.kernel else self.refusals.get(name, "could run, but comes later")

        width = max(map(len, self._names))
        return "\n".join(
            f"{'*' if name == self.kernel else ' '} {name:{width}}  {verdict(name)}" for name in self._names
        )


def explain(x: Tensor, w: Float8Tensor, bias: Tensor | None = None) -> Explanation:
    """Says which kernel `F.linear(x, w, bias)` takes, and why not the others. Print the result."""
    if not isinstance(w, Float8Tensor) or w.ndim != 2:
        raise TypeError(f"explain takes a 2-D Float8Tensor as its weight, not a {type(w).__name__} {list(w.shape)}")
    x, bias = _cast_inputs(x, w, bias)
    qdata, scale, input_scale, options = linear_operands(w)
    product = table.describe_product(table.signature(x, qdata, scale, bias, input_scale), *options)
    return Explanation(
        table.choose(product).name, {entry.name: table.refusal(entry, product) for entry in table.PRODUCTS}
    )
