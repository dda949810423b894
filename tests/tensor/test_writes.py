import math

import pytest
import torch
import torch.nn.functional as F
from support import GRANULARITIES, assert_equal, assert_same_storage, kept_share, relative_error, weight

import float8
from float8 import Float8Tensor

WRITES = {
    "add_": lambda w, d: w.add_(d, alpha=2),
    "sub_": lambda w, d: w.sub_(d),
    "mul_": lambda w, d: w.mul_(d),
    "negative mul_": lambda w, d: w.mul_(-3),
    "addmm_": lambda w, d: w.addmm_(d[:, :4], d[:4], beta=0.5),
    "copy_": lambda w, d: w.copy_(d[0] * 1e-6),
    "fill_": lambda w, d: w.fill_(1000),
    "out": lambda w, d: torch.add(d, w, out=w),
    "data": lambda w, d: w.data.add_(d),
    "transposed": lambda w, d: w.T.add_(d.T),
    "rows": lambda w, d: w[100:140].add_(d[:40] * 10),
    "columns": lambda w, d: w[:, 7:50:3].mul_(20),
    "one row": lambda w, d: w[3].copy_(d[0] * 30),
    "setitem": lambda w, d: w.__setitem__((slice(5, 90), slice(130, None)), 40.0),
    "index_put_": lambda w, d: w.__setitem__(torch.tensor([1, 149]), d[:2] * 30),
    "flat": lambda w, d: w.view(-1)[::2].zero_(),
    "heads": lambda w, d: w.view(3, 50, 140)[1].add_(d[:50] * 10),
    "split": lambda w, d: w.chunk(3)[1].zero_(),
    "foreach": lambda w, d: torch._foreach_add_([w[:50], w[50:]], [d[:50], d[50:]]),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_land(device, name, granularity, mode):
    w, delta = weight(150, 140, granularity=granularity, device=device), torch.randn(150, 140, device=device)
    before, expected = w.dequantize(), w.dequantize()
    WRITES[name](expected, delta)
    with mode():
        WRITES[name](w, delta)
    assert relative_error(w.dequantize(), expected) < 0.05 < relative_error(before, expected) / 2


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("size", [1e-2, 1e-3])
def test_small_sums_are_kept(device, granularity, size):
    w = weight(1024, 1024, granularity=granularity, dtype=torch.bfloat16, device=device)
    before = w.dequantize(torch.float32)
    delta = (torch.randn_like(before) * before.std() * size).bfloat16()
    w.data += delta
    assert isinstance(w, Float8Tensor)
    assert kept_share(w.dequantize(torch.float32) - before, delta) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_what_a_write_does_not_touch_keeps_its_bytes(device, granularity):
    w = weight(150, 140, granularity=granularity, device=device)
    original = w.clone()
    w += 0
    assert_same_storage(w, original)
    w[5:9, 3:8] *= 0.5
    w[5:9, 3:8] = original[5:9, 3:8]
    assert_equal(w.dequantize(), original.dequantize())


def test_views_see_writes_to_their_base(device):
    w = weight(150, 140, granularity="block", device=device)
    cut, row = w[100:140, 7:], w[3]
    w.add_(1000)
    assert_equal(cut.dequantize(), w.dequantize()[100:140, 7:])
    assert_equal(row.clone(), w.dequantize()[3])


def test_batch_norm_updates_statistics_that_are_fp8(device):
    w, x = weight(2, 8, device=device).fill_(1), torch.randn(30, 8, device=device) * 5 + 20
    expected = w.dequantize()
    for statistics in (w, expected):
        F.batch_norm(x, statistics[0], statistics[1], training=True)
    assert relative_error(w, expected) < 0.05


def test_apply_lands():
    w = weight(8, 16)
    expected = w.dequantize().abs()
    assert relative_error(w.apply_(abs), expected) < 1e-6


def test_one_expert_changes_alone(device):
    w = weight(3, 8, 16, granularity="tensor", device=device)
    expected = w.dequantize()
    w[1] = expected[1] = 448.0
    assert_equal(w.dequantize(), expected)


def test_a_positive_factor_rounds_nothing(device):
    w = weight(20, 30, device=device)
    before = w.dequantize()
    w.mul_(1.001).div_(3)
    torch.testing.assert_close(w.dequantize(), before * 1.001 / 3, rtol=1e-6, atol=0)


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_dense_values_are_quantized_to_nearest(device, granularity):
    w, values = weight(150, 140, granularity=granularity, device=device), torch.randn(150, 140)
    expected = float8.quantize(values, w.recipe)
    assert_same_storage(w.clone().copy_(values), expected)
    assert_same_storage(w.clone().T.copy_(values.T).T, expected)
    w.data = values
    assert_same_storage(w, expected)
    assert_equal(values.copy_(w), expected.dequantize())


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda w: w[2:].add_(math.nan), "holds NaN or inf"),
        (lambda w: w.mul_(1e39), "holds NaN or inf"),
        (lambda w: w.copy_(torch.full((8, 16), math.inf)), "holds NaN or inf"),
        (lambda w: w.copy_(weight(8, 16).qdata), "without its scales"),
        (lambda w: w.t_(), "would change or share"),
        (lambda w: w.resize_(4), "would change or share"),
        (lambda w: torch.empty(0).set_(w), "would change or share"),
        (lambda w: w.view(torch.int32).zero_(), "cannot write to the bits"),
        (lambda w: w[0].expand(3, 16).add_(1), "elements share memory"),
        (lambda w: w.add_(torch.ones(3)), "must match the size"),
    ],
)
def test_a_write_that_cannot_land_raises_and_changes_nothing(write, message):
    w = weight(8, 16)
    original = w.clone()
    with pytest.raises((RuntimeError, ValueError), match=message):
        write(w)
    assert_same_storage(w, original)


def test_autograd_notices_a_write_to_a_saved_weight():
    w = weight(8, 16)
    y = F.linear(torch.randn(2, 16, requires_grad=True), w)
    w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_fp8_parts_are_copied_without_rounding(device, granularity):
    w = weight(2, 150, 140, granularity=granularity, device=device)
    target = torch.empty_like(w)
    for rows in (slice(70, None), slice(70)):
        for columns in (slice(33), slice(33, None)):
            target[:, rows, columns] = w[:, rows, columns].clone()
    assert_same_storage(target, w)
    assert_same_storage(torch.empty_like(w).copy_(torch.cat([part.clone() for part in w.split(7, 2)], 2)), w)


@pytest.mark.parametrize("granularity", ["tensor", "block"])
def test_an_fp8_part_does_not_force_its_scale_on_its_neighbours(device, granularity):
    w, small = (weight(rows, 140, granularity=granularity, device=device) for rows in (150, 70))
    expected = torch.cat([small.div_(10).dequantize(), w.dequantize()[70:]])
    w[:70] = small
    assert relative_error(w.dequantize(), expected) < 0.04


def test_copying_its_own_values_back_changes_nothing(device):
    w = weight(150, 140, dtype=torch.bfloat16, device=device).mul_(1.001)
    assert_same_storage(w.clone().copy_(w.dequantize()), w)


def test_a_block_takes_the_larger_of_two_scales_that_are_a_doubling_apart():
    top = weight(8, 16, granularity="tensor")
    bottom = float8.Float8Tensor(top.qdata.clone(), top.scale * 2, top.recipe, top.dtype)
    joined, at_once, in_turn = torch.cat([top, bottom]), *(weight(16, 16, granularity="tensor") for _ in range(2))
    at_once.copy_(joined)
    in_turn.zero_()
    in_turn[:8], in_turn[8:] = top, bottom
    for w in (at_once, in_turn):
        assert torch.equal(w.scale, bottom.scale)
        torch.testing.assert_close(w.dequantize(), joined.dequantize(), rtol=0, atol=float(w.scale) * 2**-10)
