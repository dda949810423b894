"""Compiled products of one x, which Inductor joins into one call. Without a GPU, tracing is told that it has one."""

import io
import sys

import pytest
import torch
import torch.nn.functional as F
from support import E5M2, assert_equal, weight
from torch._dynamo.testing import CompileCounterWithBackend

from float8 import ops
from float8.compile import linear
from float8.kernels.runtime.device import Device

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """How many weights each call of the operator took."""
    counts, multiply = [], ops.products.MATMUL

    def counted(operands):
        if sys._getframe(1).f_code.co_name == "sibling_linears":
            counts.append(len(operands.weights))
        return multiply(operands)

    monkeypatch.setattr(linear, "describe", lambda device: Device(device, 80, 108))
    monkeypatch.setattr(ops.products, "MATMUL", counted)
    return counts


def random(device, *shape):
    return torch.randn(shape).to(device, torch.bfloat16)


def weights(device, *heights, **recipe):
    return [weight(n, 128, dtype=torch.bfloat16, device=device, **recipe) for n in heights]


def products(x, *ws):
    return [F.linear(x, w) for w in ws]


def assert_compiles_alike(function, *arguments, **options):
    with torch.no_grad():
        assert_equal(torch.compile(function, fullgraph=True, **options)(*arguments), function(*arguments))


@pytest.mark.parametrize("granularity", ["row", "tensor", "block"])
def test_attention_and_a_gated_layer_take_one_call_each(device, granularity, calls):
    def layer(x, bias, q, k, v, gate, up):
        q, k, v = F.linear(x, q).neg(), F.linear(x, k, bias).flip(-1), F.linear(x, v)
        return k, v, F.linear(q, gate).relu(), F.linear(q, up)

    ws = weights(device, 128, 40, 33, 200, 200, granularity=granularity)
    assert_compiles_alike(layer, random(device, 2, 3, 128), random(device, 80)[::2], *ws)
    assert calls == [3, 2]


def test_one_graph_serves_every_number_of_rows(device, calls):
    ws, counter = weights(device, 48, 64, 32), CompileCounterWithBackend("inductor")
    compiled = torch.compile(lambda x: products(x, *ws), backend=counter, fullgraph=True, dynamic=True)
    for rows in (3, 16, 17, 300):
        x = random(device, rows, 128)
        assert_equal(compiled(x), products(x, *ws))
    assert (counter.frame_count, calls) == (1, [3] * 4)


def test_many_siblings_are_joined_a_few_at_a_time(device, calls):
    assert_compiles_alike(products, random(device, 128, 2).T, *weights(device, *range(16, 25)))
    assert sorted(calls) == [1, 4, 4]


def test_the_same_weight_twice_gives_two_tensors(device):
    (w,) = weights(device, 48)
    assert_compiles_alike(lambda x: (F.linear(x, w).neg_(), F.linear(x, w)), random(device, 1, 128))


def test_recipes_that_differ(device, calls):
    ws = *weights(device, 48), *weights(device, 48, granularity="block"), *weights(device, 48, activations="dynamic")
    assert_compiles_alike(products, random(device, 2, 128), *ws)
    assert calls == [1, 1]


def test_formats_that_differ(device, calls):
    (e4m3,), e5m2 = weights(device, 48), weight(32, 128, dtype=torch.bfloat16, device=device, fp8=E5M2)
    assert_compiles_alike(products, random(device, 2, 128), e4m3, e5m2, e4m3[:16].clone())
    assert calls == [3]


def test_a_product_that_needs_its_siblings_result(device, calls):
    assert_compiles_alike(lambda x, a, b: F.linear(x, b, F.linear(x, a)), random(device, 128), *weights(device, 48, 48))
    assert calls == [1, 1]


def test_a_weight_or_x_that_is_written_between_two_products(device):
    def layer(x, a, b, c):
        first = F.linear(x, a)
        a.copy_(b)
        second = F.linear(x, a)
        x.neg_()
        return first, second, F.linear(x, c)

    arguments = random(device, 2, 128), *weights(device, 48, 48, 48)
    with torch.no_grad():
        expected = layer(*(each.clone() for each in arguments))
        assert_equal(torch.compile(layer, fullgraph=True)(*arguments), expected)


def test_nothing_moves_ahead_of_an_operator_that_may_have_effects(device, calls):
    @torch.library.custom_op("float8_tests::wait", mutates_args=())
    def wait(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    wait.register_fake(torch.empty_like)
    assert_compiles_alike(
        lambda x, a, b: (wait(F.linear(x, a)), F.linear(x, b)),
        random(device, 2, 128),
        *weights(device, 48, 48),
        options={"reorder_for_locality": False},
    )
    assert calls == [1, 1]


def test_many_rows_and_gradients_keep_the_plain_operator(device, calls):
    ws, x = weights(device, 48, 48), random(device, 2, 128).requires_grad_()
    assert_compiles_alike(products, random(device, 17, 128), *ws)
    results = [sum(function(x, *ws)).sum() for function in (torch.compile(products, fullgraph=True), products)]
    torch.testing.assert_close(*(torch.autograd.grad(result, x) for result in results))
    assert calls == []


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_does_not_name_the_operator(device, strict):
    layer = torch.nn.Linear(128, 48, bias=False)
    layer.weight = torch.nn.Parameter(*weights(device, 48), requires_grad=False)
    program = torch.export.export(layer, (random(device, 2, 128),), strict=strict)
    torch.export.save(program, buffer := io.BytesIO())
    assert b"_sibling_linears" not in buffer.getvalue()
    assert "float8.linear" in str(program.run_decompositions().graph)


def test_opcheck(device):
    ws, x = weights(device, 48, 20), random(device, 2, 128)
    operands = [w.qdata for w in ws], [w.scale for w in ws], [None, random(device, 20)]
    checks = "test_faketensor", "test_aot_dispatch_dynamic"  # the others compare fp8 tensors, which torch cannot
    torch.library.opcheck(ops.sibling_linears, (x, *operands, 1, 0, "auto", False, None, ""), test_utils=checks)


def test_a_weight_that_does_not_fit_is_refused_by_name(device):
    ws, x = weights(device, 48, 20), random(device, 2, 128)
    with pytest.raises(RuntimeError, match=r"scale must be \[20, 1\]"):
        ops.sibling_linears(x, [w.qdata for w in ws], [ws[0].scale] * 2, [None] * 2, 1, 0, "auto", False, None, "")
