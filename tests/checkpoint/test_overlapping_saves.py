"""Saves to one folder take turns."""

import threading
from concurrent.futures import ThreadPoolExecutor

import filelock
import torch
from checkpoint_support import assert_same_state

import float8
from float8.checkpoint.io import atomic


def state(value):
    return {name: torch.full((64,), value) for name in "abc"}


def test_a_save_waits_for_one_that_is_moving_its_files(tmp_path, monkeypatch):
    float8.save(state(0.0), tmp_path, max_shard_size=256)
    has_asked, others, acquire, replace = threading.Event(), [], filelock.FileLock.acquire, atomic._replace
    was_held = []

    def acquire_in_turn(lock, *args, **kwargs):
        try:
            return acquire(lock, blocking=False)
        except filelock.Timeout:
            was_held.append(True)
            has_asked.set()
            return acquire(lock, *args, **kwargs)

    def replace_once_overlapped(source, target):
        if not others:
            others.append(pool.submit(float8.save, state(2.0), tmp_path, max_shard_size=512))
            others[0].add_done_callback(lambda _: has_asked.set())
            has_asked.wait()
        replace(source, target)

    monkeypatch.setattr(filelock.FileLock, "acquire", acquire_in_turn)
    monkeypatch.setattr(atomic, "_replace", replace_once_overlapped)
    with ThreadPoolExecutor(1) as pool:
        float8.save(state(1.0), tmp_path, max_shard_size=256)
        others[0].result()
    assert was_held
    assert_same_state(float8.load(tmp_path), state(2.0))
    assert len(list(tmp_path.iterdir())) == 3  # two shards and their index
