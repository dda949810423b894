"""Both of torch.save's formats give every tensor that they hold, or an error."""

import collections
import pickle
import re

import pytest
import torch
from checkpoint_support import assert_same_state, mlp, write_pickle
from torch import nn

import float8

FORMATS = [
    {"_use_new_zipfile_serialization": is_zip, "pickle_protocol": protocol}
    for is_zip in (True, False)
    for protocol in (2, 5)
]


@pytest.fixture(params=FORMATS, ids=["zip-2", "zip-5", "stream-2", "stream-5"])
def saved(request, tmp_path):
    def save(value):
        torch.save(value, tmp_path / "model.pt", **request.param)
        return tmp_path / "model.pt"

    return save


def test_dense_tensors(saved):
    base = torch.randn(6, 8)
    state = {"a": base, "view": base[2:, 1::2].T, "p": nn.Parameter(base.half()), "empty": torch.zeros(0, 3)}
    state |= {"flags": base > 0, "count": torch.tensor(3), "repeated": torch.arange(3).expand(2, 3)}
    state |= {"wide": torch.arange(3).to(torch.uint16), "é": base.to(torch.complex128)}
    assert_same_state(loaded := float8.load(saved(state)), state)
    assert loaded["view"].untyped_storage().nbytes() == state["view"].nbytes


def test_fp8_weights(saved):
    float8.quantize_(model := mlp())
    assert_same_state(float8.load(saved(model.state_dict())), model.state_dict())


def test_tensors_in_dicts_lists_and_tuples(saved):
    a, b, c = torch.randn(3, 4).unbind()
    settings = {"ids": {1, 2}, "steps": collections.Counter([3]), "raw": b"\xff", "on": torch.device("cpu"), "z": 1j}
    value = {"state": {0: {"step": a}, (1, 2): b}, "ema": [None, (c, {"w": a})], "settings": settings}
    wanted = {"state.0.step": a, "state.(1, 2)": b, "ema.1.0": c, "ema.1.1.w": a}
    assert_same_state(float8.load(saved(value)), wanted)


def with_attribute(tensor):
    tensor.factor = torch.ones(1)
    return tensor


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda t: {"x": {"weight": t}, "x.weight": t + 1}, "x.weight: two of its nested values"),
        (lambda t: {1: t, "1": t + 1}, "1: two of its nested values"),
        (lambda t: {"w": with_attribute(t)}, "w: it holds a tensor that would be dropped"),
        (lambda t: {"w": with_attribute(nn.Parameter(t))}, "w: it holds a tensor that would be dropped"),
        (lambda t: {t: 1}, "it holds a tensor that would be dropped"),
        (lambda t: {"w": t.expand(2**20, 2**20, 2)}, "its tensors are views that repeat its data"),
        (lambda t: {"w" * 1001: t}, "a name in its pickle is longer"),
        (lambda t: t, "a checkpoint's pickled value should be of type dict"),
    ],
)
def test_what_cannot_be_given_whole_is_refused(value, message, saved):
    with pytest.raises(ValueError, match=re.escape(f"model.pt: {message}")):
        float8.load(saved(value(torch.ones(2))))


def test_a_file_that_is_cut_short_anywhere(saved):
    data = (file := saved({"a": torch.ones(40), "b": torch.ones(3)})).read_bytes()
    for size in [*range(30, len(data), 37), len(data) - 1]:
        file.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"model\.pt: .*truncated"):
            float8.load(file)


def test_a_file_from_python_2_and_torch_0_3(tmp_path):
    """Its strings are bytes, its OrderedDict is built from a list, and its storage is a view of another."""
    storage = b"(U\x07storagectorch\nFloatStorage\nU\x011U\x03cpuK\x04(U\x012K\x01K\x03ttQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\x01K\x02\x85K\x01\x85tR"
    state = b"\x80\x02ccollections\nOrderedDict\n]](U\x02\xc3\xa9" + tensor + b"ea\x85R."
    preamble = b"".join(pickle.dumps(each, 2) for each in (0x1950A86A20F9469CFC6C, 1001, {}))
    data = (4).to_bytes(8, "little") + bytes(torch.arange(4.0).view(torch.uint8).tolist())
    (tmp_path / "old.pth").write_bytes(preamble + state + pickle.dumps(["1"], 2) + data)
    assert_same_state(float8.load(tmp_path), {"é": torch.tensor([2.0, 3.0])})


def test_a_key_that_a_dict_has_twice(tmp_path):
    with pytest.raises(ValueError, match="the key 'a' twice"):
        float8.load(write_pickle(tmp_path / "model.pt", b"\x80\x02}(U\x01aK\x01U\x01aK\x02u."))
