import concurrent.futures
import threading
import time

import pytest
from support import run_python

from float8.kernels.runtime.cache import cache_folder, cached_binary


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOAT8_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_only_the_same_inputs_are_served_from_disk():
    builds = iter([b"first", b"second"])
    results = [cached_binary("kernel", inputs, lambda: next(builds)) for inputs in ("a", "a", "b", "a")]
    assert results == [b"first", b"first", b"second", b"first"]


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-1], lambda old: b"X" + old[1:]])
def test_a_corrupt_entry_is_built_again(folder, damage):
    cached_binary("kernel", "a", lambda: b"old")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached_binary("kernel", "a", lambda: b"new") == b"new"
    assert cached_binary("kernel", "a", lambda: b"newer") == b"new"


def test_a_home_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "home").write_text("")  # permissions would not stop root, but a file in the way does
    monkeypatch.delenv("FLOAT8_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert cache_folder() == tmp_path / "home/.cache/float8"
    assert cached_binary("kernel", "a", lambda: b"built") == b"built"
    assert cached_binary("kernel", "a", lambda: b"built again") == b"built"


def test_threads_that_need_the_same_kernel_build_it_once():
    builds, all_asking = [], threading.Barrier(4)

    def build():
        builds.append(time.sleep(0.05))  # the others arrive meanwhile
        return b"built"

    def ask(_):
        all_asking.wait()
        return cached_binary("kernel", "a", build)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert (list(pool.map(ask, range(4))), len(builds)) == ([b"built"] * 4, 1)


def test_processes_never_read_half_an_entry(folder):
    program = """
        import runpy
        cache = runpy.run_path("float8/kernels/runtime/cache.py")
        binaries = {key: bytes([key]) * 200_000 for key in range(100)}
        print(all(cache["cached_binary"]("kernel", str(key), lambda: binary) == binary for key, binary in binaries.items()))
    """
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_python, [program] * 4)) == ["True"] * 4
    assert len(list(folder.iterdir())) == 100
