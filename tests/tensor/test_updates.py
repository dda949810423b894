"""A small update is kept on average by every route, and taking it off again gives the base back."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import FP8_DTYPES, assert_equal, assert_same_storage, kept_share, relative_error, weight
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn

import float8
from float8 import Recipe
from float8.tensor import requantizing
from float8.tensor.write_history import WriteHistory

ROWS = torch.arange(256)


@pytest.fixture(autouse=True)
def own_history(monkeypatch):
    """All tests draw the same weight and update, so one would seem to undo the writes of another."""
    monkeypatch.setattr(requantizing, "HISTORY", WriteHistory())


def by_indexing(index):
    def write(w, delta):
        w[index] += delta[index]

    return write


def by_rows(w, delta):
    for row in range(len(w)):
        w[row] = w[row] + delta[row]


def by_assignment(w, delta):
    w.data = w + delta


def beside_a_replacement(w, delta):
    """Half of the values are pruned, which is a large change, and the others get the update."""
    w.copy_((w + delta) * (delta != 0))


ROUTES = {
    "add_": lambda w, delta: w.add_(delta),
    "copy_": lambda w, delta: w.copy_(w + delta),
    "copy_ from the host": lambda w, delta: w.copy_((w + delta).cpu()),
    "foreach copy_": lambda w, delta: torch._foreach_copy_([w], [w + delta]),
    "flat copy_": lambda w, delta: w.view(-1).copy_((w + delta).view(-1)),
    "index_copy_": lambda w, delta: w.index_copy_(0, ROWS.to(w.device), w + delta),
    "indices": by_indexing(ROWS),
    "mask": by_indexing(ROWS >= 0),
    "list": by_indexing(ROWS.tolist()),
    "columns": by_indexing((slice(None), ROWS)),
    "rows": by_rows,
    "data": by_assignment,
}


def weight_and_update(device="cpu", size=0.01, dtype=torch.float32, **recipe):
    w = float8.quantize(torch.randn(256, 256, dtype=dtype, device=device), Recipe(**recipe))
    return w, torch.randn(256, 256, dtype=dtype, device=device) * size


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("dtype", "granularity"), [(torch.float32, "row"), (torch.bfloat16, "tensor")])
def test_a_small_update_is_kept(device, route, dtype, granularity):
    w, delta = weight_and_update(device, dtype=dtype, granularity=granularity)
    before = w.dequantize(torch.float32)
    ROUTES[route](w, delta)
    assert kept_share(w.dequantize(torch.float32) - before, delta) == pytest.approx(1, abs=0.07)


def test_a_small_update_is_kept_beside_a_large_change():
    w, delta = weight_and_update()
    before = w.dequantize()
    beside_a_replacement(w, delta.mul_(torch.rand_like(delta) < 0.5))
    assert kept_share(w.dequantize() - before, delta) == pytest.approx(1, abs=0.07)
    assert not w.dequantize()[delta == 0].any()


@pytest.mark.parametrize("route", ["add_", "copy_", "indices"])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_keeps_it_too(route, backend, fresh_compiler):
    w, delta = weight_and_update()
    before = w.dequantize()
    torch.compile(ROUTES[route], backend=backend, fullgraph=True)(w, delta)
    assert kept_share(w.dequantize() - before, delta) == pytest.approx(1, abs=0.07)


def test_one_value_moves_by_many_tiny_steps():
    w = float8.quantize(torch.tensor([[1.0, 8.0]]))
    for _ in range(400):
        w[0, 0] += 0.005
    assert w[0, 0].item() == pytest.approx(3, abs=1.2)


def test_one_value_can_be_set_from_a_tensor():
    w = float8.quantize(torch.tensor([[1.0, 1.0, 448.0]]))
    w[0, 0], w[0][1] = torch.tensor(16.0), torch.tensor(-32.0)
    assert w.tolist() == [[16, -32, 448]]


def test_repeats_of_one_update_get_noise_of_their_own():
    w, delta = weight_and_update(size=0.001)
    expected = w.dequantize() + 100 * delta
    for _ in range(100):
        w += delta
    assert relative_error(w.dequantize(), expected) < 0.09  # the same random numbers each time would give 0.7


@pytest.mark.parametrize("average", [{"avg_fn": get_ema_avg_fn(0.98)}, {"multi_avg_fn": get_ema_multi_avg_fn(0.98)}])
def test_torchs_moving_average_follows(average):
    float8.quantize_(model := nn.Linear(128, 128, bias=False))
    (averaged := AveragedModel(model, **average)).update_parameters(model)
    before = model.weight.dequantize()
    change = model.weight.add_(torch.randn(128, 128) * before.std() / 3).dequantize() - before
    for _ in range(50):
        averaged.update_parameters(model)
    assert kept_share(averaged.module.weight.dequantize() - before, change) == pytest.approx(1 - 0.98**50, abs=0.04)


@pytest.mark.parametrize(
    ("layer", "recipe"),
    [(lambda: nn.Linear(64, 64), Recipe("tensor", "static")), (lambda: nn.Conv2d(16, 16, 3), Recipe())],
)
def test_a_list_of_weights_is_restored_exactly(device, layer, recipe):
    """diffusers' EMAModel does this around a validation."""
    stored, model = layer().to(device), layer().to(device)
    for each, input_scale in ((stored, 0.5), (model, 0.25)):
        scales = {"weight": input_scale} if recipe.activations == "static" else None
        float8.quantize_(each, recipe, convolutions=True, input_scales=scales)
    stored.weight.add_(stored.weight * 0.6)  # Its scales grow, as in training.
    torch._foreach_copy_(*([each.data for each in module.parameters()] for module in (model, stored)))
    assert_same_storage(model.weight, stored.weight)
    assert_equal([model.weight.input_scale, model.bias], [stored.weight.input_scale, stored.bias])


def test_the_bytes_follow_the_seed_and_not_the_caller():
    base, delta = weight_and_update()
    results = []
    for module_name, seed in (("program", 1), ("torch.nn.modules.module", 1), ("program", 2)):
        torch.manual_seed(seed)
        results.append(eval("w.copy_(w + delta)", {"__name__": module_name, "w": base.clone(), "delta": delta}))
    assert_same_storage(results[0], results[1])
    assert not torch.equal(results[0], results[2])


def test_the_values_that_a_weight_came_from_change_nothing(device):
    values = torch.randn(64, 64, device=device)
    assert_same_storage(float8.quantize(values).copy_(values), float8.quantize(values))


def test_sixteen_bits_add_no_noise_to_what_is_not_updated(device):
    w, delta = weight_and_update(device, dtype=torch.bfloat16)
    before = w.dequantize(torch.float32)
    delta[:, 8:] = 0
    w.copy_(w + delta)
    assert relative_error(w.dequantize(torch.float32)[:, 8:], before[:, 8:]) < 1e-5  # only subnormals lose a bit


def quantized(model):
    float8.quantize_(model, convolutions=True)
    return model


def assigned(model):
    model.weight = nn.Parameter(quantized(copy.deepcopy(model)).weight.detach(), requires_grad=False)
    return model


@pytest.mark.parametrize("prepare", [quantized, assigned, lambda model: pickle.loads(pickle.dumps(quantized(model)))])
@pytest.mark.parametrize("layer", [lambda: nn.Linear(64, 64), lambda: nn.Conv2d(16, 16, 3)])
def test_a_load_of_near_values_gives_the_bytes_of_quantizing(device, prepare, layer):
    tuned = layer().to(device)
    model = prepare(copy.deepcopy(tuned))
    tuned.weight.data += torch.randn_like(tuned.weight) * tuned.weight.std() / 100
    model.load_state_dict(state := tuned.state_dict())
    assert type(state["weight"]) is torch.Tensor
    assert_same_storage(model.weight, quantized(tuned).weight)


@pytest.mark.parametrize("route", ["add_", "copy_", "indices"])
@pytest.mark.parametrize("granularity", ["row", "tensor", (1, 32)])
def test_taking_an_update_off_gives_the_base_back(device, route, granularity):
    w, delta = weight_and_update(device, granularity=granularity)
    base, drifts = w.dequantize(), []
    for _ in range(20):
        ROUTES[route](w, delta)
        ROUTES[route](w, -delta)
        drifts.append(relative_error(w.dequantize(), base))
    assert drifts[0] < 0.006 and drifts[-1] < 0.007  # independent rounding gives 0.03 and 0.13


@pytest.mark.parametrize("undo", ["add_", "copy_"])
def test_a_large_update_comes_off_too(undo):
    w, delta = weight_and_update(size=0.4)
    base = w.dequantize()
    for _ in range(20):
        w.copy_(w + delta)
        ROUTES[undo](w, -delta)
    assert relative_error(w.dequantize(), base) < 0.035


@pytest.mark.parametrize("route", ["add_", "copy_"])
def test_what_remains_of_updates_that_take_turns_is_kept(route):
    w, delta = weight_and_update()
    before = w.dequantize()
    for _ in range(30):
        ROUTES[route](w, delta)
        ROUTES[route](w, -0.8 * delta)
    assert kept_share(w.dequantize() - before, 6 * delta) == pytest.approx(1, abs=0.07)


def test_an_update_that_changes_between_cycles_comes_off_each_time():
    w, delta = weight_and_update()
    base = w.dequantize()
    for _ in range(20):
        delta += torch.randn_like(delta) / 1000
        w.add_(delta).sub_(delta)
    assert relative_error(w.dequantize(), base) < 0.01


@pytest.mark.parametrize("fp8", FP8_DTYPES)
def test_updates_come_off_in_any_order_and_after_a_move(fp8):
    w = weight(3, 128, 128, fp8=fp8)
    base = w.dequantize()
    first, second = (torch.randn_like(base) * base.abs() / 100 for _ in range(2))
    one_merge = relative_error(w.clone().add_(first).dequantize(), base + first)
    w = pickle.loads(pickle.dumps(w.add_(first).add_(second)))
    assert relative_error(w.sub_(first).sub_(second).dequantize(), base) < one_merge / 2


def test_autograd_notices_a_write_through_a_view():
    for write in (lambda w: w[:2].add_(1), lambda w: w.detach().add_(1), lambda w: w[3].zero_()):
        y = F.linear(torch.randn(2, 16, requires_grad=True), w := weight(8, 16))
        write(w)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_dequantize_has_derivatives():
    w, other = weight(8, 16, dtype=torch.bfloat16), torch.randn(8, 16).bfloat16()
    exact = w.dequantize(torch.float32)
    values = w.requires_grad_().dequantize(torch.float32)
    assert type(values) is torch.Tensor
    assert_equal(values.detach(), exact)
    (values * other).sum().backward()
    assert_equal(w.grad, other)


def test_dequantize_of_a_row_has_derivatives():
    w, other = weight(8, 16).requires_grad_(), torch.randn(16)
    (w[3].dequantize() * other).sum().backward()
    assert_equal(w.grad, F.pad(other[None], (0, 0, 3, 4)))


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.mT, lambda w: w[1], lambda w: w[0, 64:, 3:]])
def test_nbytes_counts_the_data_and_the_scales(view):
    w = view(weight(2, 150, 140, granularity="block", activations="static"))
    assert w.nbytes == w.qdata.nbytes + w.scale.nbytes + w.input_scale.nbytes
    assert w.itemsize == w.element_size() == 1
