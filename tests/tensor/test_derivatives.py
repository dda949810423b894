"""Every derivative is right or raises. Tangents and gradients are tiny, so one that is rounded to fp8 shows."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from architectures import transformers
from support import E4M3, assert_equal, relative_error, weight
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import float8
from float8 import ops
from float8.integrations import experts

MODES = "none", "auto", "dynamic", "static"
TINY = 1e-9
PRODUCTS = {
    "linear": F.linear,
    "mm": lambda x, w, bias: torch.mm(x, w.T) + bias,
    "over outputs": lambda x, w, bias: torch.mm(x, w) + bias,
}


def with_duals(function, x, tangent):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))))


def with_jvp(function, x, tangent):
    return func.jvp(function, (x,), (tangent,))


def gradient_of_gradient(function, x, tangent):
    """The product of the Jacobian and the tangent, by two backward passes that both record a graph."""
    y = function(x := x.detach().requires_grad_())
    (gradient,) = torch.autograd.grad(y, x, probe := torch.ones_like(y, requires_grad=True), create_graph=True)
    return y, torch.autograd.grad(gradient, probe, tangent, create_graph=True)[0]


def with_saved_tensor_hooks(function, x, tangent):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
        return gradient_of_gradient(function, x, tangent)


def vjp_of_vjp(function, x, tangent):
    y, pull_back = func.vjp(function, x)
    return y, func.vjp(pull_back, torch.ones_like(y))[1]((tangent,))[0]


FORWARD_WAYS, BACKWARD_WAYS = [with_duals, with_jvp], [gradient_of_gradient, with_saved_tensor_hooks, vjp_of_vjp]


@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("way", FORWARD_WAYS + BACKWARD_WAYS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_products_derivative_by_its_input(activations, way, name):
    product, w, bias = PRODUCTS[name], weight(16, 16, activations=activations), torch.randn(16)
    x, tangent = torch.randn(3, 16), TINY * torch.randn(3, 16)
    for _ in range(3):  # which opens the eager short cut
        expected = product(x, w, bias)
    if way in FORWARD_WAYS and name == "mm" and activations in ("dynamic", "static"):
        with pytest.raises(NotImplementedError, match="has no forward-mode derivative"):
            way(lambda x: product(x, w, bias), x, tangent)
        return
    value, derivative = way(lambda x: product(x, w, bias), x, tangent)
    assert relative_error(value, expected) < 1e-6
    assert relative_error(derivative, product(tangent, w.dequantize(), 0 * bias)) < 1e-5


@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("way", FORWARD_WAYS + BACKWARD_WAYS)
def test_a_products_derivative_by_its_bias_and_weight(activations, way):
    x, w, bias = torch.randn(3, 16), weight(8, 16, activations=activations), torch.randn(8)
    by_bias, by_weight = TINY * torch.randn(8), TINY * torch.randn(8, 16)
    assert relative_error(way(lambda bias: F.linear(x, w, bias), bias, by_bias)[1], by_bias.expand(3, 8)) < 1e-6
    is_refused = way is with_jvp and activations in ("dynamic", "static")  # torch.func hides the weight's type
    with pytest.raises(NotImplementedError) if is_refused else contextlib.nullcontext():
        assert relative_error(way(lambda w: F.linear(x, w, bias), w, by_weight)[1], x @ by_weight.T) < 1e-5


@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
def test_hessians(activations, outer, inner):
    x, w = torch.randn(16), weight(8, 16, activations=activations)
    hessian = outer(inner(lambda x: F.linear(TINY * x, w).square().sum()))(x)
    assert relative_error(hessian, 2 * TINY**2 * w.dequantize().T @ w.dequantize()) < 1e-5


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_recomputed_product_rounds_as_it_first_did(use_reentrant):
    x, w = torch.randn(3, 16, requires_grad=True), weight(16, 16, activations="dynamic")

    def layers(x):
        return torch.mm(torch.mm(x, w.T).square(), w.T)

    checkpoint(layers, x, use_reentrant=use_reentrant).sum().backward()
    assert_equal(x.grad, torch.autograd.grad(layers(x).sum(), x)[0])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_recomputed_dequantize_has_its_gradient(use_reentrant):
    x, w = torch.randn(8, 16, requires_grad=True), weight(8, 16).requires_grad_()
    checkpoint(lambda x: x * w.dequantize(), x, use_reentrant=use_reentrant).sum().backward()
    assert_equal(w.grad, x.detach())


@pytest.mark.parametrize("way", BACKWARD_WAYS)
def test_a_grouped_products_second_gradient(way):
    w, offsets = weight(2, 16, 16, activations="static"), torch.tensor([1, 4]).int()
    x, tangent = torch.randn(4, 16), TINY * torch.randn(4, 16)
    _, derivative = way(lambda x: F.grouped_mm(x, w.mT, offs=offsets), x, tangent)
    assert relative_error(derivative, torch.einsum("mk,mnk->mn", tangent, w.dequantize()[[0, 1, 1, 1]])) < 1e-5


def operators():
    """Each is a function of one tensor [16, 16]."""
    w, stack, seed, recipe = weight(16, 16), weight(2, 16, 16), torch.tensor(1), (1, 0, "none", False, None)
    ones, ids, offsets = torch.ones(16, 16), torch.zeros(16, 1).long(), torch.tensor([16, 16]).int()
    parts, lists = (w.qdata, w.scale), ([stack.qdata] * 2, [stack.scale] * 2, [None] * 2, [None] * 2)
    whole_stacks, by_offsets = torch.ops.float8._experts, torch.ops.float8._grouped_experts
    return {
        "linear": lambda x: ops.linear(ones, w.qdata, x[:, :1], None, None, *recipe),
        "grouped_linear": lambda x: ops.grouped_linear(x, offsets, stack.qdata, stack.scale, None, *recipe),
        "_mixture": lambda x: ops.mixture_of_experts(ones, ids, x[:, :1], *lists, "relu", False, *recipe),
        "_experts": lambda x: whole_stacks(x, ids, ones[:, :1], stack, stack, None, None, False, "relu", False),
        "_grouped_experts": lambda x: by_offsets(ones, offsets, stack, x[:2], False),
        "_sort_rows": lambda x: ops.sort_rows(x, ids, 2)[0],
        "_weighted_sum": lambda x: ops.weighted_sum(x, ones[:, :1], ids),
        "_quantize_rows": lambda x: ops.quantize_rows(x)[1],
        "_quantized_linear": lambda x: ops.quantized_linear(w.qdata, x[:, :1], *parts, None, 1, False),
        "_sibling_linears": lambda x: ops.sibling_linears(ones, [w.qdata], [w.scale], [x[0]], *recipe, "")[0],
        "quantize": lambda x: ops.quantize(x, E4M3, 1, 0, None, None, None, None)[1],
        "dequantize": lambda x: ops.dequantize(w.qdata, x[:, :1], 1, 0, torch.float32),
        "stochastic_round": lambda x: ops.stochastic_round(x, E4M3, seed).float(),
        "merge_lora": lambda x: ops.merge_lora(*parts, 1, 0, [x], [ones], [1.0], seed)[1],
    }


def test_no_operator_drops_a_derivative():
    x = torch.rand(16, 16)
    for function in operators().values():
        for way in FORWARD_WAYS:
            with pytest.raises(NotImplementedError, match="has no forward-mode derivative"):
                way(function, x, x)
        result = function(x.clone().requires_grad_())
        assert_equal(result, function(x))
        with pytest.raises(RuntimeError, match="no gradient"):
            result.sum().backward()
        with pytest.raises(RuntimeError):
            func.grad(lambda x, function=function: function(x).sum())(x)


@pytest.fixture(params=["silu", "mish"])  # the second runs between two grouped products
def layer(request):
    sizes = {"num_experts": 4, "hidden_size": 64, "moe_intermediate_size": 32, "hidden_act": request.param}
    config = transformers.Qwen3MoeConfig(experts_implementation=experts.NAME, **sizes)
    layer = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts(config)
    for parameter in layer.parameters():
        parameter.detach().normal_(0, 0.2)
    float8.quantize_(layer)
    return layer


@pytest.mark.parametrize("way", FORWARD_WAYS + BACKWARD_WAYS)
def test_a_mixture(layer, way):
    x, (weights, ids) = torch.randn(4, 64), torch.rand(4, 4).topk(2)
    for _ in range(3):  # which opens the eager short cut
        expected = layer(x, ids, weights)
    # The result is linear in the routing weights, so its derivative along them is the result itself.
    assert relative_error(way(lambda weights: layer(x, ids, weights), weights, weights)[1], expected) < 1e-5

    layer.config._experts_implementation = "eager"
    _, expected = with_jvp(lambda x: layer(x, ids, weights), x, x)
    layer.config._experts_implementation = experts.NAME
    with pytest.raises(NotImplementedError) if way in FORWARD_WAYS else contextlib.nullcontext():
        assert relative_error(way(lambda x: layer(x, ids, weights), x, x)[1], expected) < 1e-5


def test_a_gradient_reaches_a_batch_of_mixtures(layer):
    x, (weights, ids) = torch.randn(4, 64), torch.rand(4, 4).topk(2)
    batched = func.grad(lambda xs: func.vmap(lambda x: layer(x, ids, weights))(xs).sum())(torch.stack([x, x]))
    layer(x.requires_grad_(), ids, weights).sum().backward()
    assert relative_error(batched, x.grad.expand(2, 4, 64)) < 1e-5
