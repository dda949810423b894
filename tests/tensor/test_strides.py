"""A weight has the strides of its dense twin, and so the same calls copy it or share its memory."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, assert_same_storage, weight
from torch import nn

import float8

CALLS = {
    "t, contiguous": lambda w: w.t().contiguous(),
    "columns, contiguous": lambda w: w[:, :8].contiguous(),
    "one column, contiguous": lambda w: w[:, 3].contiguous(),
    "every other row, contiguous": lambda w: w[::2].contiguous(),
    "rows, contiguous": lambda w: w[2:5].contiguous(),
    "t, t, contiguous": lambda w: w.t().t().contiguous(),
    "expand, contiguous": lambda w: w.expand(2, -1, -1).contiguous(),
    "t, reshape": lambda w: w.t().reshape(-1),
    "t, reshape within a dimension": lambda w: w.t().reshape(4, 4, 12),
    "columns, flatten": lambda w: w[:, :8].flatten(),
    "rows, flatten": lambda w: w[2:5].flatten(),
    "heads, ravel": lambda w: w.view(3, 4, 16).transpose(0, 1).ravel(),
    "diagonal, contiguous": lambda w: w.diagonal().contiguous(),
    "t, detach, contiguous": lambda w: w.t().detach().contiguous(),
    "t, clone": lambda w: w.t().clone(),
    "t, deepcopy": lambda w: copy.deepcopy(w.t()),
    "t, zeros_like": lambda w: torch.zeros_like(w.t()),
    "t, arithmetic": lambda w: w.t() * 2,
    "t, as_strided": lambda w: w.t().as_strided((2, 3), (1, 5), 7),
    "rows, as_strided": lambda w: w[2:].as_strided((2, 3), (1, 5)),
    "unsafe_split": lambda w: w.unsafe_split(5)[1],
    "channels_last": lambda w: w.view(12, 4, 2, 2).contiguous(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("is_stored_transposed", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_reaches_the_weight_exactly_if_it_would_reach_a_dense_one(device, name, is_stored_transposed, mode):
    w = weight(16, 12, device=device).t().contiguous() if is_stored_transposed else weight(12, 16, device=device)
    twin = w.dequantize()
    with mode():
        actual, expected = CALLS[name](w), CALLS[name](twin)
        assert actual.stride() == expected.stride()
        assert_equal(actual, expected)
        actual.zero_()
        expected.zero_()
    assert_equal(w.dequantize(), twin)


def test_a_view_takes_a_shape_that_dense_strides_would_not_allow(device):
    w = weight(12, 16, device=device)
    assert_equal(w.t().view(-1), w.dequantize().t().flatten())


@pytest.mark.parametrize("function", [torch.as_strided, torch.as_strided_copy])
def test_as_strided_refuses_what_lies_around_a_slice(function):
    w = weight(12, 16)
    for part, offset in ((w[:, :8], None), (w[2:], 3), (w.view(-1)[5:], 0)):
        with pytest.raises(RuntimeError, match="cannot see the storage around"):
            function(part, (2, 2), (1, 2), offset)


def test_is_set_to():
    w = weight(12, 16)
    assert w.is_set_to(w.detach()) and w[1].is_set_to(w[1])
    assert not any((w.is_set_to(w.clone()), w.is_set_to(w.t()), w[1].is_set_to(w[2]), w.is_set_to(w.dequantize())))


@pytest.mark.parametrize("kernel", [(3, 3), (1, 1), (2, 2, 2)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_channels_last_convolution_keeps_its_layout(device, kernel, mode):
    kind, layout = (nn.Conv2d, torch.channels_last) if len(kernel) == 2 else (nn.Conv3d, torch.channels_last_3d)
    dense = kind(8, 12, kernel, device=device).requires_grad_(False)
    layer, x = copy.deepcopy(dense), torch.randn(2, 8, *[5] * len(kernel), device=device)
    w = weight(12, dense.weight[0].numel(), device=device).view(dense.weight.shape)
    layer.weight = nn.Parameter(w.clone(), requires_grad=False)
    dense.weight.copy_(w)
    for each in (layer, dense):
        each.to(memory_format=layout)
    assert_same_storage(torch.empty_like(w).copy_(layer.weight), w)
    with mode():
        assert layer.weight.stride() == layer.weight.half().stride() == dense.weight.stride()
        assert layer(x).stride() == dense(x).stride()
        torch.testing.assert_close(layer(x), dense(x))


def test_a_compiled_function_copies_where_eager_code_does(device, fresh_compiler):
    def product_after_a_write_to_a_copy(x, w):
        w.t().contiguous().zero_()
        return F.linear(x, w)

    x, w = torch.randn(2, 16, device=device), weight(12, 16, device=device)
    expected = F.linear(x, w)
    assert_equal(torch.compile(product_after_a_write_to_a_copy, backend="aot_eager", fullgraph=True)(x, w), expected)


def test_quantizing_and_compiling_keep_channels_last(device, fresh_compiler):
    layer = nn.Conv2d(8, 12, 3, device=device).to(memory_format=torch.channels_last)
    x = torch.randn(2, 8, 5, 5, device=device)
    expected = layer(x).stride()
    float8.quantize_(layer, convolutions=True)
    assert layer(x).stride() == torch.compile(layer, backend="aot_eager")(x).stride() == expected
    float8.dequantize_(layer)
    assert layer(x).stride() == expected
