"""Files that are many, or are replaced while they or their tensors are in use."""

import os
import shutil
import sys
import weakref
from pathlib import Path

import pytest
import torch
from checkpoint_support import assert_same_state, mlp, tiny
from support import assert_equal, weight
from torch import nn

import float8
from float8.checkpoint.io.data_file import DataFile
from float8.cli import main

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def files_in_use(folder):
    opened = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return [each for each in opened + Path("/proc/self/maps").read_text().splitlines() if str(folder) in each]


@pytest.mark.parametrize("write", [float8.save, torch.save])
def test_tensors_keep_their_values_when_their_file_is_overwritten(write, tmp_path):
    float8.quantize_(model := mlp())
    float8.quantize_(other := mlp())
    write(model.state_dict(), file := tmp_path / "a.safetensors")
    write(other.state_dict(), tmp_path / "b.safetensors")
    float8.load_(loaded := mlp(device="meta"), file)
    state = float8.load(file)
    assert sys.platform != "linux" or not files_in_use(tmp_path)
    shutil.copyfile(tmp_path / "b.safetensors", file)
    assert_same_state(state, model.state_dict())
    assert_same_state(loaded.state_dict(), model.state_dict())


def is_mapped(tensor, folder):
    address = getattr(tensor, "qdata", tensor).data_ptr()
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]
    return any(address in range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines)


@needs_proc
@pytest.mark.parametrize("write", [float8.save, torch.save])
def test_with_mmap_the_file_backs_its_tensors(write, tmp_path):
    float8.quantize_(model := mlp())
    write(model.state_dict(), file := tmp_path / "model.safetensors")
    state, before = float8.load(file, mmap=True), file.read_bytes()
    assert_same_state(state, model.state_dict())
    assert all(is_mapped(tensor, tmp_path) for tensor in state.values())
    for tensor in state.values():
        tensor.zero_()
    assert file.read_bytes() == before


@needs_proc
@pytest.mark.parametrize("mmap", [False, True])
def test_from_pretrained_maps_only_when_asked(mmap, tmp_path):
    float8.quantize_(model := tiny("llama"))
    float8.save(model, tmp_path)
    opened = float8.from_pretrained(tmp_path, **({"mmap": True} if mmap else {}))
    assert {is_mapped(parameter, tmp_path) for parameter in opened.parameters()} == {mmap}


def test_a_model_with_values_is_filled_one_tensor_at_a_time(tmp_path, monkeypatch):
    float8.save(wanted := mlp((8,) * 9), tmp_path)
    references, most_alive, read = [], [], DataFile.read

    def counted_read(*args):
        most_alive.append(sum(each() is not None for each in references))
        references.append(weakref.ref((tensor := read(*args)).untyped_storage()))
        return tensor

    monkeypatch.setattr(DataFile, "read", counted_read)
    float8.load_(model := mlp((8,) * 9), tmp_path)
    assert set(most_alive) == {0}
    assert_same_state(model.state_dict(), wanted.state_dict())


def test_a_file_that_is_replaced_halfway_through_filling_a_model_says_so(tmp_path, monkeypatch):
    float8.save(mlp(), file := tmp_path / "model.safetensors")
    model, read = mlp(), DataFile.read
    before = model[0].weight.detach().clone()

    def read_after_a_save(*args):
        if not torch.equal(model[0].weight, before):
            float8.save(mlp(), file)
        return read(*args)

    monkeypatch.setattr(DataFile, "read", read_after_a_save)
    with pytest.raises(ValueError, match=r"replaced while it was being read.*holds only a part"):
        float8.load_(model, file)


def test_loaded_tensors_share_no_memory(tmp_path):
    shared = torch.ones(4, 4)
    float8.save({"0.weight": shared, "1.weight": shared}, tmp_path)
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False, device="meta") for _ in range(2)))
    float8.load_(model, tmp_path)
    model[0].weight.data.zero_()
    assert_equal(model[1].weight.data, shared)


@needs_proc
def test_no_file_is_in_use_when_a_save_replaces_it(tmp_path, monkeypatch):
    """Windows would refuse."""
    float8.quantize_(model := mlp())
    float8.save(model, tmp_path, max_shard_size=100)
    in_use, unlink = [], Path.unlink
    monkeypatch.setattr(Path, "unlink", lambda *a, **k: (in_use.append(files_in_use(tmp_path)), unlink(*a, **k)))
    assert main(["convert", str(tmp_path), str(tmp_path)]) == 0
    assert in_use and {Path(file).name for files in in_use for file in files} <= {".float8-lock"}


@needs_proc
def test_open_files_do_not_grow_with_the_shards(tmp_path, monkeypatch):
    float8.save(state := {str(i): torch.ones(1) * i for i in range(30)}, tmp_path, max_shard_size=1)
    counts, read = [], DataFile.read
    monkeypatch.setattr(DataFile, "read", lambda *args: (counts.append(len(files_in_use(tmp_path))), read(*args))[1])
    assert_same_state(float8.load(tmp_path), state)
    assert counts == [0] * 30


@pytest.mark.parametrize("max_shard_size", [1, 10**9])
def test_a_save_at_any_moment_of_a_load_never_gives_a_mixture(max_shard_size, tmp_path, monkeypatch):
    # The same shapes, so that only the config tells the blocks apart.
    old, new = ({f"{i}.weight": weight(8, 8, granularity=(rows, 8)) for i in range(2)} for rows in (4, 5))
    open_file, outcomes = Path.open, []

    def open_after_a_save(path, *args, **kwargs):
        if next(countdown, None) == 0:
            float8.save(new, tmp_path, "fp8", max_shard_size=max_shard_size)
        return open_file(path, *args, **kwargs)

    while "old" not in outcomes:
        float8.save(old, tmp_path, "fp8", max_shard_size=max_shard_size)
        countdown = iter(range(len(outcomes), -1, -1))
        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", open_after_a_save)
            try:
                loaded = float8.load(tmp_path)
            except ValueError as error:
                assert "replaced while it was being read" in str(error)
                outcomes.append("error")
                continue
        outcomes.append("new" if loaded["0.weight"].recipe == new["0.weight"].recipe else "old")
        assert_same_state(loaded, new if outcomes[-1] == "new" else old)
    assert "error" in outcomes
