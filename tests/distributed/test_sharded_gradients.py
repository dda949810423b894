"""`set_gradients` on sharded models. Every rank has the same input, so a shard's gradient is part of the whole one."""

import pytest
import torch
from ranks import Ranks
from support import assert_equal
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import float8


def layers(trains):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 64))
    float8.quantize_(model)
    return model.requires_grad_(trains)


def gradients(model):
    model.zero_grad()
    x = torch.randn(5, 64, generator=torch.Generator().manual_seed(1), requires_grad=True)
    model(x).square().sum().backward()
    found = [each.grad for each in model.parameters() if each.requires_grad]
    return [x.grad, *(each.full_tensor() if hasattr(each, "full_tensor") else each for each in found)]


def follow_the_setting():
    mesh = init_device_mesh("cpu", (2,))
    for trains in False, True:
        single, sharded = layers(trains), layers(trains)
        float8.set_gradients(sharded, "fp8")
        float8.set_gradients(single, "fp8")
        fully_shard(sharded[0], mesh=mesh)
        fully_shard(sharded, mesh=mesh)
        assert_equal(gradients(sharded), gradients(single))
        for precision in None, "fp8":
            with torch.no_grad():
                sharded(torch.ones(1, 64))  # the root's weights stay gathered after this
            float8.set_gradients(sharded, precision)
            float8.set_gradients(single, precision)
            assert_equal(gradients(sharded), gradients(single))

    with torch.no_grad():
        sharded(torch.ones(1, 64))
    with pytest.raises(ValueError, match=r"weight is a copy that FSDP has gathered"):
        float8.set_gradients(sharded[2], None)
    sharded.reshard()
    for model in sharded, single:
        float8.set_gradients(model[2], None)
    assert_equal(gradients(sharded), gradients(single))

    split = parallelize_module(layers(False), mesh, {"0": ColwiseParallel()})
    for model in split, distribute_module(layers(False), mesh):
        with pytest.raises(ValueError, match=r"0\.weight is a DTensor outside FSDP"):
            float8.set_gradients(model, "fp8")


def test_gathered_weights_follow_the_setting(tmp_path_factory):
    ranks = Ranks(2, tmp_path_factory)
    try:
        ranks.run(follow_the_setting)
    finally:
        ranks.stop()
