"""Work grows in step with a model's tensors, buffers and modules. It is counted in lines of Python run."""

import sys

import pytest
import torch
from torch import nn

import float8
from float8 import Recipe
from float8.cli import main


def build(count, device="cpu"):
    """Wide, with buffers and ties, and with names that also end other names."""
    with torch.device(device):
        blocks = [nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 16)) for _ in range(count)]
        for block in blocks:
            block[2].weight = block[0].weight
        return nn.Sequential(*(layer for block in blocks for layer in block))


def quantized(count):
    float8.quantize_(model := build(count), Recipe("tensor"), lambda _, name: int(name) // 3 % 2)
    float8.quantize_(model)
    return model


def quantize_(count, folder):
    model = build(count)
    return lambda: float8.quantize_(model)


def save_in_shards(count, folder):
    model = quantized(count)
    return lambda: float8.save(model, folder, max_shard_size=2000)


def load_under_a_prefix(count, folder):
    state = quantized(count).state_dict()
    float8.save({f"net.{key}": value for key, value in state.items()} | {f"x{i}.0.weight": torch.ones(1) for i in range(count)}, folder)  # fmt: skip
    model = build(count, "meta")
    return lambda: float8.load_(model, folder)


def load_mixed_schemes(count, folder):
    float8.save(quantized(count), folder, "compressed-tensors")
    return lambda: float8.load(folder)


def quantize_a_pickle(count, folder):
    torch.save(build(count).state_dict(), f"{folder}.pt")
    return lambda: main(["quantize", f"{folder}.pt", str(folder)])


def steps(job):
    count, previous = 0, sys.gettrace()

    def step(*args):
        nonlocal count
        count += 1
        return step

    sys.settrace(step)
    try:
        job()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("job", [quantize_, save_in_shards, load_under_a_prefix, load_mixed_schemes, quantize_a_pickle])
def test_ten_times_the_model_is_ten_times_the_work(job, tmp_path):
    job(2, tmp_path / "warm")()
    small, large = (steps(job(count, tmp_path / str(count))) for count in (10, 100))
    assert 5 * small < large < 10.3 * small
