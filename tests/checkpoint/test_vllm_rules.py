"""An export that vLLM does not support is refused with an error that names the layer and the way out."""

import re

import pytest
import torch
from checkpoint_support import FOREIGN
from served_architectures import build

import float8
from float8 import Recipe

CT = "compressed-tensors"


def projections(*but):
    return lambda module, name: name.endswith("_proj") and not name.endswith(but)


def objections_to(model, format, tmp_path):
    try:
        float8.save(model, tmp_path, format, reader="vllm")
    except ValueError as error:
        assert not list(tmp_path.iterdir())
        return str(error).split("vLLM does not support")[1:] or [str(error)]
    return []


@pytest.mark.parametrize(
    ("family", "changes", "format", "recipe", "filter_fn", "message"),
    [
        ("mixtral", {}, CT, Recipe(), projections("v_proj"), r"k_proj, .*q_proj, .*v_proj: it joins them.*one recipe"),
        ("mixtral", {"num_key_value_heads": 2}, "fp8", Recipe("block"), None, r"k_proj, .*whole blocks.*'row'"),
        ("qwen3_5_moe", {}, "fp8", Recipe("block"), None, r"in_proj_a, .*in_proj_b: .*whole blocks.*--exclude"),
        ("mixtral", {}, CT, Recipe((1, 32)), projections(), r"o_proj.*: its only groups are MXFP8's"),
        ("mixtral", {}, CT, Recipe("block", "static"), projections(), r"o_proj.*: it has no blocks with static"),
        ("mixtral", {}, CT, Recipe("row", "none"), None, r"block_sparse_moe\.experts: experts need"),
        ("mixtral", {}, CT, Recipe("row", "static"), None, r"block_sparse_moe\.experts: experts need"),
        ("mixtral", {}, CT, Recipe("tensor"), None, r"block_sparse_moe\.experts: experts need"),
        ("granite_hybrid", {"mamba_d_state": 128}, "fp8", Recipe("block"), None, r"input_linear.*: it does not take these experts stacked"),
        ("nemotron_h", {}, "fp8", Recipe("block"), None, r"mixer\.in_proj: .*whole blocks"),
        ("jamba", {}, CT, Recipe(), None, r"mamba\.dt_proj.*: its Mamba-1 layers are always dense"),
        ("mixtral", {}, "fp8", Recipe("block"), lambda _, name: name == "lm_head", r"lm_head: only compressed-tensors"),
        ("mixtral", {}, CT, Recipe(), lambda _, name: name == "lm_head", None),
        ("mixtral", {}, CT, Recipe("tensor", "static"), None, None),
        ("nemotron_h", {"ssm_state_size": 128}, "fp8", Recipe("block"), None, None),
        ("granite_hybrid", {}, CT, Recipe(), None, None),
        *((family, {}, "fp8", Recipe("block"), None, None) for family in ("deepseek_v3", "qwen3_next", "llama4")),
    ],
)  # fmt: skip
def test_each_rule(family, changes, format, recipe, filter_fn, message, tmp_path):
    model = build(family, **changes)
    scales = dict.fromkeys(model.state_dict(), 0.1) if recipe.activations == "static" else None
    float8.quantize_(model, recipe, filter_fn, input_scales=scales)
    told = objections_to(model, format, tmp_path)
    assert [bool(re.search(message, each)) for each in told] == [True] * (message is not None), told


def test_a_layers_experts_must_agree(tmp_path):
    stack = (model := build("mixtral")).model.layers[0].mlp.experts
    stack.down_proj = torch.nn.Parameter(float8.quantize(stack.down_proj), requires_grad=False)
    (told,) = objections_to(model, CT, tmp_path)
    assert "block_sparse_moe.experts: it joins them" in told


@pytest.mark.parametrize("format", [CT, "fp8"])
def test_mxfp8(format, tmp_path):
    told = objections_to(float8.load(FOREIGN / "ct_mxfp8"), format, tmp_path)
    assert ["it takes MXFP8 as compressed-tensors" in each for each in told] == [True] * (format != CT)
