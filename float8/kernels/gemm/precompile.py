"""Compiles, in the background, the kernels that a weight will need for other numbers of rows.

Otherwise every few prompt lengths would wait half a second for a new tiling. This only fills the cache: which kernel
a product takes never depends on what is in it.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import queue
import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from float8.kernels.gemm.problem import Matmul
from float8.kernels.registry import Operation
from float8.kernels.runtime import dry_run
from float8.kernels.runtime.cache import cached_binary

MOST_THREADS = 8
# The best tiling changes where x fills a tile, and slowly in between. These are the ends of such stretches.
_FILLED = (*range(0, 32, 8), *range(32, 256, 16), *range(256, 2048, 64), *range(2048, 8192, 256))
ROW_COUNTS = [m for filled in _FILLED for m in (filled, filled + 1) if m]
_KERNELS_FOLDER = Path(__file__).parents[1]

_jobs: queue.PriorityQueue[tuple[int, int, Callable[[], Any]]] = queue.PriorityQueue()
_arrivals = itertools.count()
_workers: set[threading.Thread] = set()


@functools.cache
def for_other_row_counts(operation: Operation, p: Matmul) -> None:
    def find_launches() -> None:
        found: set[Any] = set()
        for m in _rows_that_change_the_code(operation, p):
            kernel = operation.ranked(problem := replace(p, batch_shape=(m,)))[0]
            for launch in {*dry_run.needed_by(functools.partial(operation.prepare, kernel, problem))} - found:
                found.add(launch)
                _submit(m, launch.build)

    _submit(0, find_launches)


def _rows_that_change_the_code(operation: Operation, p: Matmul) -> list[int]:
    """Returns the fewest rows for each kernel and tiling that is chosen, from the disk cache where possible.

    NVRTC runs without Python's lock, but this search takes it from the caller for a tenth of a second.
    """

    def search() -> bytes:
        fewest_rows: dict[Hashable, int] = {}
        for m in ROW_COUNTS:
            kernel = operation.ranked(problem := replace(p, batch_shape=(m,)))[0]
            tiling = kernel.best_tiling(problem)
            # Nothing else that depends on the rows chooses code.
            fewest_rows.setdefault((kernel, tiling, tiling and problem.rows_per_group <= tiling.shape[0]), m)
        return json.dumps(list(fewest_rows.values())).encode()

    enabled = [kernel.name for kernel in operation.kernels if not kernel.disabled_reason()]
    inputs = p, enabled, torch.__version__, _digest_of_code(_KERNELS_FOLDER)
    return json.loads(cached_binary("rows", repr(inputs), search))


@functools.cache
def _digest_of_code(folder: Path) -> str:
    """Returns what changes with any refusal, tiling or estimate."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))).hexdigest()


def _submit(rows: int, job: Callable[[], Any]) -> None:
    """Queues a job, with fewer rows first since short prompts are the commonest. One core is left to the caller."""
    _jobs.put((rows, next(_arrivals), job))
    if len(_workers) < min(MOST_THREADS, max(1, torch.get_num_threads() - 1)) and threading.main_thread().is_alive():
        _workers.add(worker := threading.Thread(target=_work, name="float8-precompile"))
        worker.start()


def _work() -> None:
    """Runs jobs while the program lives. A pool would delay its end, and a daemon would die inside NVRTC."""
    with contextlib.suppress(queue.Empty):
        while threading.main_thread().is_alive():
            *_, job = _jobs.get_nowait()
            with contextlib.suppress(Exception):  # it fails again, and loudly, in the product that needs it
                job()
    _workers.discard(threading.current_thread())
