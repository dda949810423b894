"""A green context has a stream of its own, and only some of the GPU's multiprocessors."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, weight
from torch.cuda.green_contexts import GreenContext

import float8

pytestmark = pytest.mark.gpu


@functools.cache
def green_context():
    """It stays alive, since torch's allocator remembers its stream."""
    return GreenContext.create(num_sms=8, device_id=torch.cuda.current_device())


@contextlib.contextmanager
def as_the_context():
    green_context().set_context()
    try:
        yield
    finally:
        torch.cuda.synchronize()
        green_context().pop_context()


def as_the_stream():
    return torch.cuda.stream(green_context().Stream())


def product(rows, n, k, **recipe):
    w = weight(n, k, dtype=torch.bfloat16, device="cuda", **recipe)
    return (rows, k), lambda x: F.linear(x, w)


def gradient(rows, n, k):
    w = weight(n, k, dtype=torch.bfloat16, device="cuda")
    return (rows, n), lambda x: x @ w


def mixture(tokens):
    up, down = (weight(8, n, 256, dtype=torch.bfloat16, device="cuda") for n in (512, 256))
    weights, ids = torch.rand(tokens, 8, device="cuda").topk(2)
    return (tokens, 256), lambda x: torch.ops.float8._experts(
        x, ids, weights, up, down, None, None, False, "silu", True
    )


CALLS = {
    "decoding": lambda: product(1, 1024, 1024),
    "clusters that split k": lambda: product(32, 1024, 4096, activations="none"),
    "the largest clusters": lambda: gradient(8, 8192, 512),
    "persistent pairs": lambda: product(4096, 4096, 256),
    "blocks that wait for each other": lambda: mixture(64),
    "a mixture in steps": lambda: mixture(1000),
    "a cast": lambda: ((64, 256), lambda x: float8.stochastic_round(x, seed=1).float()),
}


@pytest.mark.parametrize("entered", [as_the_context, as_the_stream])
@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_runs_in_order_and_gives_the_same_bytes(entered, name):
    shape, call = CALLS[name]()
    values = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    expected = call(values)
    for _ in range(2):  # the first turn loads kernels, which may wait for the GPU
        x = torch.zeros_like(values)
        torch.cuda.synchronize()
        with entered():
            torch.cuda._sleep(10**8)  # a launch on any other stream would now read zeros
            actual = call(x.add_(values))
        torch.cuda.synchronize()
        assert_equal(actual, expected)
