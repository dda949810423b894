"""A weight has no dense memory. Whatever asks for it works on the fp8 data or raises, and the process lives."""

import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support import assert_same_storage, weight
from torch import nn

import float8

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


def test_share_memory_shares_the_data_and_the_scales():
    layer = nn.Linear(64, 64)
    float8.quantize_(layer)
    original = layer.weight.clone()
    assert not layer.weight.is_shared() and not layer.weight[0].is_shared()
    layer.share_memory()
    assert layer.weight.is_shared() and layer.weight[0].is_shared()
    received = pickle.loads(ForkingPickler.dumps(layer.weight))
    assert_same_storage(received, original)
    received.add_(1)
    assert_same_storage(layer.weight, received)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("is_traced", [False, True])
def test_torchscript_runs_but_cannot_be_saved(is_traced):
    layer, x = nn.Linear(64, 64), torch.randn(64)
    float8.quantize_(layer)
    module = torch.jit.trace(layer, torch.ones(64)) if is_traced else torch.jit.script(layer)
    torch.testing.assert_close(module(x), layer(x))
    with pytest.raises(RuntimeError, match=r'no dense memory|storage on different device "meta"'):
        torch.jit.save(module, io.BytesIO())


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[0]])
def test_no_other_library_is_handed_a_pointer(device, view):
    w = view(weight(8, 16, device=device))
    with pytest.raises(BufferError, match=r"pass its dequantize\(\)"):
        torch.from_dlpack(w)
    with pytest.raises(RuntimeError, match=r"no dense memory|Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(w)
    assert not hasattr(w, "__cuda_array_interface__")
