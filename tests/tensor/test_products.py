import math

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st
from products import assert_is_product
from support import DENSE_DTYPES, FP8_DTYPES, GRANULARITIES, assert_equal, exact, quick, relative_error, weight
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import float8
from float8 import Recipe

MODES = "auto", "dynamic", "static", "none"
sizes = st.sampled_from([0, 1, 13, 50, 144, 256])


class Recorder(TorchDispatchMode):
    """Records the package's ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(each, float8.Float8Tensor) for each in types):
            return NotImplemented
        if op.namespace == "float8":
            self.calls.append((op._opname, list(args[0].shape)))
        return op(*args, **(kwargs or {}))


@quick
@given(
    st.tuples(sizes, sizes, sizes),
    st.sampled_from(GRANULARITIES),
    st.sampled_from(MODES),
    st.sampled_from(FP8_DTYPES),
    st.sampled_from(DENSE_DTYPES),
    st.booleans(),
)
def test_linear_of_any_shape_and_recipe(device, shape, granularity, activations, fp8, dtype, has_bias):
    m, n, k = shape
    w = weight(n, k, granularity=granularity, activations=activations, fp8=fp8, dtype=dtype, device=device)
    x = torch.randn(m, k).to(device, dtype)
    bias = torch.randn(n).to(device, dtype) if has_bias else None
    assert_is_product(F.linear(x, w, bias), x, w, bias)


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_any_strides_and_offsets(device, rows, granularity):
    def random(*shape):
        return torch.randn(shape).to(device, torch.bfloat16)

    whole = weight(300, 400, granularity=granularity, dtype=torch.bfloat16, device=device)
    inputs = random(256, rows).T, random(rows, 512)[:, ::2], random(rows * 256 + 1)[1:].view(rows, 256), random(256)
    for w in (whole[:64, :256], whole[1:65, 3:259], whole[128:256:2, 128:384], whole[3:67, :256].clone()[16:]):
        bias = random(2 * len(w) + 1)[1::2]
        for x in (*inputs, random(1, 256).expand(rows, 256), random(rows, 2, 256).transpose(0, 1)):
            assert_is_product(F.linear(x, w, bias), x, w, bias)


PRODUCTS = {
    "keywords": lambda x, w, b: F.linear(input=x, weight=w, bias=b),
    "broadcast bias": lambda x, w, b: F.linear(x, w, b[None]),
    "scalar bias": lambda x, w, b: F.linear(x, w, b[0]),
    "mm": lambda x, w, b: torch.mm(x, w.t()),
    "weight first": lambda x, w, b: w @ x.T,
    "over outputs": lambda x, w, b: x[:, :24] @ w,
    "vector": lambda x, w, b: w @ x[0],
    "vector first": lambda x, w, b: x[0] @ w.T,
    "addmm": lambda x, w, b: torch.addmm(b, x, w.T),
    "scaled addmm": lambda x, w, b: torch.addmm(x[:, :24], x, w.T, beta=0.5, alpha=-2),
    "ignored addend": lambda x, w, b: torch.addmm(b * math.nan, x, w.T, beta=0),
    "batched": lambda x, w, b: x.view(2, 3, 40).transpose(0, 1) @ w.mT,
    "batched, weight first": lambda x, w, b: w @ x.view(2, 3, 40).mT,
    "bmm": lambda x, w, b: torch.bmm(x.view(2, 3, 40), w.T.expand(2, 40, 24)),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_every_spelling_multiplies_in_fp8(device, name, mode):
    w = weight(24, 40, granularity=(5, 16), activations="none", device=device)
    x, bias = torch.randn(6, 40, device=device), torch.randn(24, device=device)
    with mode(), Recorder() as recorder:
        actual = PRODUCTS[name](x, w, bias)
    torch.testing.assert_close(actual, PRODUCTS[name](x, w.dequantize(), bias))
    assert [op for op, _ in recorder.calls] == ["linear"]


@pytest.mark.parametrize("activations", MODES)
def test_bmm_takes_each_expert_in_turn(device, activations):
    w = weight(3, 32, 48, activations=activations, dtype=torch.bfloat16, device=device)
    x = torch.randn(3, 5, 48).to(device, torch.bfloat16)
    for actual in (torch.bmm(x, w.mT), x @ w.transpose(1, 2), torch.bmm(w, x.mT).mT):
        for expert in range(3):
            assert_is_product(actual[expert], x[expert], w[expert])


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_embedding_dequantizes_only_its_rows(device, granularity):
    w = weight(300, 50, granularity=granularity, device=device)
    indices = torch.tensor([[0, 299, 128], [5, 5, 127]], device=device)
    with Recorder() as recorder:
        rows = F.embedding(indices, w)
    assert_equal(rows, w.dequantize()[indices])
    assert recorder.calls == [("dequantize", [6, 50])]
    assert_equal(F.embedding(indices % 50, w.T), w.dequantize().T[indices % 50])
    assert_equal(w[7:][indices // 2 - 20], w.dequantize()[7:][indices // 2 - 20])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    w, x, bias = weight(32, 48, device=device), torch.randn(5, 48, device=device), torch.randn(32, device=device)
    with torch.autocast(device, dtype):
        results = F.linear(x, w, bias), torch.addmm(bias, x, w.T)
        product = torch.mm(x, w.T)
    for result in results:
        assert_is_product(result, x.to(dtype), w.to(dtype), bias.to(dtype))
    assert_is_product(product, x.to(dtype), w.to(dtype))


@pytest.mark.parametrize("rows", [4, 48])
@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("granularity", ["row", "tensor", "block"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_activation_spoils_its_own_row_only(device, rows, activations, granularity, bad):
    w = weight(64, 256, granularity=granularity, activations=activations, dtype=torch.bfloat16, device=device)
    x = torch.randn(rows, 256).to(device, torch.bfloat16)
    x[0], x[1] = 0, 1e-30
    clean = F.linear(x, w)
    x[2, 200] = bad
    spoiled = F.linear(x, w)
    assert clean.isfinite().all() and not clean[0].any() and not spoiled[2].isfinite().any()
    spoiled[2] = clean[2]
    assert_equal(spoiled, clean)


def test_activation_cap_clips_but_does_not_hide_inf(device):
    w = float8.quantize(torch.eye(32, device=device), Recipe(activations="dynamic", activation_cap=7))
    x = torch.zeros(2, 32, device=device)
    x[:, :2] = torch.tensor([[1000, 2**-14], [math.inf, 1]])
    result = F.linear(x, w)
    torch.testing.assert_close(result[0, :2].cpu(), torch.tensor([7, 2**-14]), rtol=1e-6, atol=0)
    assert result[1].isnan().all()


@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("product", [F.linear, lambda x, w, b: torch.mm(x[0], w.T)[None] + b], ids=["linear", "mm"])
def test_small_gradients_pass_a_frozen_weight_with_no_dense_copy_saved(device, activations, granularity, product):
    w = weight(144, 160, granularity=granularity, activations=activations, device=device)
    x = torch.randn(1, 20, 160, device=device, requires_grad=True)
    bias = torch.randn(144, device=device, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = product(x, w, bias)
    grad = torch.randn_like(y) * 1e-12
    y.backward(grad)
    assert relative_error(x.grad, grad.double() @ exact(w)) < 1e-6
    assert relative_error(bias.grad, grad.sum((0, 1))) < 1e-6
    assert saved and all(isinstance(each, float8.Float8Tensor) or each.nbytes <= w.numel() for each in saved)


@pytest.mark.parametrize("product", [torch.mm, torch.matmul])
def test_the_gradient_of_a_product_over_outputs_is_not_rounded_to_fp8(device, product):
    w = weight(32, 48, activations="static", device=device)
    x = torch.randn(20, 32, device=device, requires_grad=True)
    grad = torch.randn(20, 48, device=device) * 1e-12
    product(x, w).backward(grad)
    assert relative_error(x.grad, grad.double() @ exact(w).T) < 1e-6


def test_a_weight_that_asks_for_a_gradient_gets_one():
    w, x = torch.nn.Parameter(weight(8, 16)), torch.randn(3, 16)
    F.linear(x, w).sum().backward()
    torch.testing.assert_close(w.grad, x.sum(0).expand(8, 16))


def test_errors_name_the_cause():
    w, x = weight(8, 16), torch.randn(3, 16)
    messages = []
    for attempt in (
        lambda: F.linear(x[:, :15], w),
        lambda: F.linear(x.half(), w),
        lambda: F.linear(x, w, torch.ones(7)),
        lambda: F.linear(x, w, torch.ones(8).half()),
        lambda: float8.explain(x, w.dequantize()),
    ):
        with pytest.raises((RuntimeError, TypeError)) as error:
            attempt()
        messages.append(str(error.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
input [3, 15] cannot be multiplied by a weight that takes 16 features
the input is torch.float16 but the weight is torch.float32; cast one of them, or use autocast
bias must be [8] of torch.float32 on cpu, but is [7] of torch.float32 on cpu
bias must be [8] of torch.float32 on cpu, but is [8] of torch.float16 on cpu
explain takes a 2-D Float8Tensor as its weight, not a Tensor [8, 16]""",
    )


@pytest.mark.gpu
def test_a_weight_on_another_device_is_refused():
    with pytest.raises(RuntimeError, match="the input is on cuda:0 but the weight is on cpu"):
        F.linear(torch.randn(1, 16, device="cuda"), weight(8, 16))


@pytest.mark.parametrize("rows", [1, 64, 600])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_result_may_be_written_to_under_autograd(device, rows, dtype):
    w, x = weight(32, 64, dtype=dtype, device=device), torch.randn(rows, 64).to(device, dtype).requires_grad_()
    gradients = (torch.autograd.grad(relu(F.linear(x, w)).sum(), x)[0] for relu in (torch.relu, torch.relu_))
    assert torch.equal(*gradients)


def test_whatever_watches_the_dispatcher_sees_the_product():
    w, x = weight(8, 16), torch.randn(3, 16)
    expected = F.linear(x, w)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        F.linear(x, w)
    assert "float8::linear" in {event.name for event in profile.events()}
    assert "float8.linear" in make_fx(lambda x: F.linear(x, w))(x).code
    torch.testing.assert_close(torch.vmap(lambda row: F.linear(row, w))(x), expected)
    assert torch.equal(F.linear(x._neg_view(), w), -expected)
    assert F.linear(x.to("meta"), w.to("meta")).shape == expected.shape


def test_a_tangent_passes_the_product():
    w, x, tangent = weight(8, 16), torch.randn(3, 16), torch.randn(3, 16)
    with forward_ad.dual_level():
        result = forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, tangent), w))
        torch.testing.assert_close(result.tangent, F.linear(tangent, w))


def test_function_transforms_and_nested_inputs():
    w, x = weight(8, 16), torch.randn(3, 16)
    gradient = torch.func.grad(lambda x: F.linear(x, w).sum())(x)
    torch.testing.assert_close(gradient, w.dequantize().sum(0).expand(3, 16))
    for layout in (torch.strided, torch.jagged):
        nested = torch.nested.nested_tensor([x[:1], x], layout=layout)
        torch.testing.assert_close(F.linear(nested, w).unbind()[1], F.linear(x, w))
