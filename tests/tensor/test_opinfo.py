"""Every op of torch's OpInfo database treats an fp8 tensor as it does the dequantized one, or is listed here.

A seeded quarter of the ops get two of their cases each. OPINFO_CASES=all, or a number, runs that many cases of every op.
`-s` prints the counts.
"""

import multiprocessing
import os
import random
import re
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import opinfo
import pytest
from sweeps import sample

REQUESTED = os.environ.get("OPINFO_CASES")
CASES = None if REQUESTED == "all" else int(REQUESTED or 2)
GPU_OPS = 160  # many ops compile a kernel when they first run there
PARTS = 8


class Known(NamedTuple):
    reason: str
    pattern: str  # what the difference starts with
    ops: str


EXCEPTIONS = [
    Known(
        "The fp8 data cannot follow a change of shape or strides in place, so it raises",
        r"(forward|in place).*: RuntimeError: .* would change or share",
        "as_strided as_strided.partial_views resize_ resize_as_ squeeze squeeze.multiple t transpose unsqueeze "
        "nn.functional.dropout3d",
    ),
    Known(
        "Two tensors that one op writes to may share blocks, so it raises",
        r".*: RuntimeError: .* cannot write to several",
        "_batch_norm_with_update _native_batch_norm_legit",
    ),
    Known(
        "torch writes in two steps, and each is rounded to fp8",
        r"in place.*: AssertionError: Tensor-likes are not close",
        "nn.functional.alpha_dropout nn.functional.feature_alpha_dropout.with_train",
    ),
    Known(
        "max_norm writes to the table, and the lookup then reads what was rounded to fp8",
        r"(?s).*: AssertionError: Tensor-likes are not close.*'max_norm'",
        "nn.functional.embedding nn.functional.embedding_bag",
    ),
    Known(
        "Indexing experts gives a contiguous copy, where torch keeps the order of a transposed tensor's strides",
        r"forward.*: AssertionError: has strides",
        "__getitem__",
    ),
    Known(
        "A product with fp8 data takes no sparse operand, so it raises",
        r"backward.*: RuntimeError: Sparse CS. tensors do not have",
        "sparse.sampled_addmm",
    ),
]
GPU_EXCEPTIONS = [
    Known(
        "The samples repeat indices, and on a GPU any of their values may be the one that stays",
        r"(?s).*: AssertionError: Tensor-likes are not close.*cuda",
        " ".join(f"nn.functional.max_unpool{dims}d" for dims in (1, 2, 3)),
    ),
    Known(
        "Without dropout, the seed and the offset that it returns are uninitialized",
        r"(?s)forward.*: AssertionError: Scalars are not close.*cuda",
        "torch.ops.aten._efficient_attention_forward",
    ),
]


class Worker:
    """A process that is replaced when it dies, so that a crash fails only the op that caused it."""

    pool = None

    def call(self, function, *arguments):
        self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self.pool.submit(function, *arguments).result()
        except Exception:
            self.stop()
            raise

    def compare(self, name, device, cases):
        try:
            return self.call(opinfo.compare, name, device, cases)
        except (BrokenProcessPool, RuntimeError) as error:
            return opinfo.Outcome(0, [f"crashed: {error}"])

    def stop(self):
        if self.pool is not None:
            self.pool.shutdown()
        self.pool = None


@pytest.fixture(scope="module")
def worker():
    yield (worker := Worker())
    worker.stop()


def is_known(name, difference, exceptions=(*EXCEPTIONS, *GPU_EXCEPTIONS)):
    return any(name in known.ops.split() and re.match(known.pattern, difference) for known in exceptions)


@pytest.mark.parametrize("part", range(PARTS) if REQUESTED else sample(range(PARTS), 2))
def test_ops_treat_fp8_as_its_dense_twin(worker, device, part):
    names = worker.call(opinfo.names, device)
    if device == "cuda" and not REQUESTED:
        names = random.Random(0).sample(names, GPU_OPS)
    outcomes = {name: worker.compare(name, device, CASES) for name in names[part::PARTS]}
    unknown = {
        name: [each for each in outcome.differences if not is_known(name, each)] for name, outcome in outcomes.items()
    }
    failures = [f"{name} ({len(found)} times), {found[0]}" for name, found in unknown.items() if found]
    compared = [outcome.comparisons for outcome in outcomes.values() if outcome.comparisons]
    print(f"{sum(compared)} comparisons of {len(compared)} ops, out of {len(outcomes)}")
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
    assert len(compared) > len(outcomes) / 2  # the others, such as factories, take no float tensor


@pytest.mark.parametrize("known", EXCEPTIONS, ids=lambda known: known.ops.split()[0])
def test_each_exception_still_is_one(worker, known):
    for name in known.ops.split():
        assert any(is_known(name, each, [known]) for each in worker.compare(name, "cpu", 60).differences), name


def test_a_crash_does_not_end_the_run(worker):
    with pytest.raises(BrokenProcessPool):
        worker.call(os._exit, 1)
    assert worker.call(abs, -1) == 1
