"""Work and memory grow no faster than the job, and what saves them changes no result."""

import copy
import fnmatch
import sys

import pytest
import torch
from support import assert_same_storage
from torch import nn

import float8
from float8 import Recipe
from float8.accuracy.fitting import driver
from float8.accuracy.fitting.hessians import Hessians
from float8.accuracy.fitting.replay import Replay, Span
from float8.model import overrides

WIDTH = 8


def chain(blocks, x):
    for block in blocks:
        x = block(x)
    return x


def residual(blocks, x):
    for block in blocks:
        x = x + block(x)
    return x


def in_place(blocks, x):
    for block in blocks:
        x[:, 1:] += block(x.tanh())[:, 1:]
    return x


def u_net(blocks, x):
    skips = []
    for block in blocks[: len(blocks) // 2]:
        skips.append(x := block(x))
    for block in blocks[len(blocks) // 2 :]:
        x = block(x + skips.pop())
    return x


def through_python(blocks, x):
    """Skipping cannot give a number back."""
    size = (x := blocks[0](x)).abs().max().item()
    for block in blocks[1:]:
        x = block(x) * size
    return x


def through_an_object(blocks, x):
    state = Block.State(x)
    for block in blocks:
        block(state)
    return state.x


def checking(blocks, x):
    """Only the second batch is checked, so that the trial with the first one passes."""
    for block in blocks:
        x = block(x)
        assert len(x) != 41 or x.any()
    return x


def using_a_block_early(blocks, x):
    x = blocks[0](x)
    return chain(blocks[1:], x + blocks[-1].layer(x))


class Block(nn.Module):
    class State:
        def __init__(self, x):
            self.x = x

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        if isinstance(x, torch.Tensor):
            return self.layer(x).sin()
        x.x = self(x.x)
        return None


class Model(nn.Module):
    def __init__(self, way, depth):
        super().__init__()
        self.way, self.blocks = way, nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        return self.way(list(self.blocks), x)


def batches(count=2):
    return [torch.randn(40 + index % 2, WIDTH).cumsum(1) for index in range(count)]


def count_calls(job):
    """Of functions, in Python or not."""
    count, outer = 0, sys.getprofile()

    def profile(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(profile)
    try:
        job()
    finally:
        sys.setprofile(outer)
    return count


@pytest.mark.parametrize("way", [chain, residual, in_place, u_net, through_python, checking, using_a_block_early])
def test_each_block_meets_the_inputs_that_a_whole_run_gives(way, monkeypatch):
    model, data = Model(way, 4 if way is through_python else 6), batches()
    expected = copy.deepcopy(model)
    float8.quantize_(model, Recipe(activations="static"), batches=data)
    monkeypatch.setattr(Replay, "_restore_or_save", lambda *_: None)
    for index in range(len(model.blocks)):
        only = {f"blocks.{index}": Recipe(activations="static"), "*": None}
        float8.quantize_(expected, overrides=only, batches=data)
        assert_same_storage(model.blocks[index].layer.weight, expected.blocks[index].layer.weight)


@pytest.mark.parametrize("way", [chain, residual, in_place, u_net, through_python, through_an_object])
def test_products_grow_with_the_depth(way):
    counts = []
    for depth in (4, 40):
        model, calls = Model(way, depth), []
        for block in model.blocks:
            block.layer.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        assert all(weight.fitted for weight in float8.quantize_(model, batches=batches()).weights)
        counts.append(len(calls))
    assert counts[1] < 13 * counts[0]


def test_the_walk_by_finished_blocks_grows_with_the_depth(monkeypatch):
    monkeypatch.setattr(driver, "MOST_PASSES", 4)
    counts = []
    for depth in (4, 40):
        model, calls = Model(residual, depth), []
        for block in model.blocks:
            block.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        assert all(weight.fitted for weight in float8.quantize_(model, batches=batches()).weights)
        counts.append(len(calls) + 3 * 4)  # the last block of a pass does not return
    assert counts[1] <= 10 * counts[0]


@pytest.mark.parametrize("way", [chain, residual, in_place])
def test_a_batch_holds_one_activation_at_any_depth(way):
    model, (x,) = Model(way, 10), batches(1)
    replay = Replay(model, x, list(model.blocks), may_skip=True)
    with torch.no_grad():
        for index in range(10):
            replay.run(Span(index, index))
    assert 0 < sum(each.nbytes() for each in replay._checkpoint.values.values()) <= (1 + (way is in_place)) * x.nbytes


def test_each_expert_has_one_sum_however_tokens_are_routed():
    hessians, tokens, routes = Hessians(), torch.randn(200, 1, WIDTH), torch.rand(200, 8).topk(3).indices
    for token, experts in zip(tokens, routes.tolist(), strict=True):
        for expert in experts:
            hessians.record("w", expert, token)
    assert len(set(hessians._sums.values())) == 8
    for ((_, expert),), hessian, samples in hessians.drain():
        rows = tokens[(routes == expert).any(1), 0]
        torch.testing.assert_close(hessian, rows.T @ rows, rtol=1e-4, atol=1e-4)
        assert samples == len(rows)


@pytest.mark.parametrize("glob", ["blocks.{}.layer.weight", "*.{}.layer", "*s.{}.*"])
def test_the_work_of_choosing_grows_with_the_overrides(glob):
    counts = []
    for depth in (20, 200):
        model, chosen = Model(chain, depth), {glob.format(index): None for index in range(depth)}
        counts.append(count_calls(lambda model=model, chosen=chosen: float8.quantize_(model, overrides=chosen)))
    assert counts[1] < 12 * counts[0]


def test_the_work_of_finding_experts_grows_with_the_depth():
    def stacks(depth):
        return nn.ModuleList(nn.ParameterDict({"table": torch.empty(4, 8, 8)}) for _ in range(depth))

    small, large = (count_calls(lambda model=model: float8.quantize_(model)) for model in (stacks(20), stacks(200)))
    assert large < 12 * small


def test_the_index_of_globs_misses_no_match():
    names = ["a.b[0].weight", "layers.1.mlp.weight", "layers.12.mlp.weight", "_orig_mod.layers.2.q]x.weight"]
    globs = [
        "*",
        "a",
        "a.b[[]0]",
        "a.b[0]",
        "layers.1",
        "layers.1?",
        "layers.[!1]",
        "*.q[]]x",
        "*.[!]]lp",
        "a.b[*",
        "*ers*mlp",
    ]
    matcher = overrides.Matcher(dict.fromkeys(globs), names)
    for name in names:
        parts = name.removeprefix("_orig_mod.").split(".")
        paths = [".".join(parts[: count + 1]) for count in range(len(parts))]
        assert [each.glob for each in matcher.matching([name], [])] == [g for g in globs if fnmatch.filter(paths, g)]


@pytest.mark.parametrize("sizes", [[(2, 2), (20, 2)], [(2, 2), (2, 20)]])
def test_the_work_of_comparing_grows_with_depth_and_batches(sizes):
    counts = []
    for depth, count in [sizes[0], *sizes]:  # the first run warms caches
        reference, data = Model(residual, depth), batches(count)
        float8.quantize_(model := copy.deepcopy(reference))
        counts.append(count_calls(lambda a=reference, b=model, data=data: float8.compare(a, b, data)))
    assert counts[2] < 11 * counts[1]
