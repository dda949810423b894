"""Merging an adapter and taking it off again, many times, leaves the base nearly as it was."""

import copy

import peft
import pytest
import torch
from denoisers import fp8_flux
from support import relative_error
from torch import nn

import float8


def with_small_adapters(model):
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.01)
    return model


@pytest.mark.parametrize(
    ("options", "safe_merge", "dtype"),
    [({}, False, torch.bfloat16), ({}, True, torch.bfloat16), ({"use_dora": True}, False, torch.float32)],
)
def test_cycles_of_merge_and_unmerge(options, safe_merge, dtype):
    float8.quantize_(model := nn.Sequential(nn.Linear(128, 128)).to(dtype))
    w, base = model[0].weight, model[0].weight.dequantize(torch.float32)
    model = with_small_adapters(peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], **options)))
    drifts = []
    for _ in range(30):
        model.merge_adapter(safe_merge=safe_merge)
        assert relative_error(w.dequantize(torch.float32), base) > 0.03
        model.unmerge_adapter()
        drifts.append(relative_error(w.dequantize(torch.float32), base))
    assert drifts[0] < 0.015 and drifts[-1] < 0.03, drifts


def test_cycles_of_fuse_and_unfuse():
    base = copy.deepcopy(model := fp8_flux())
    for name in ("style", "detail"):
        model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v"]), name)
    with_small_adapters(model).set_adapters(["style", "detail"])
    for _ in range(20):
        model.fuse_lora()
        model.unfuse_lora()
    model.unload_lora()
    for name, parameter in base.named_parameters():
        assert relative_error(model.get_parameter(name), parameter) < 0.02, name
