"""What ComfyUI opens of the "comfy" format, it reads rightly."""

import json

import pytest
import torch
from checkpoint_support import assert_same_state, raw
from denoisers import DENOISERS
from support import assert_equal, relative_error, weight

import float8
from float8 import Recipe
from float8.cli import main

diffusers = pytest.importorskip("diffusers")


def flux():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    return diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=2, axes_dims_rope=(4, 4, 8), guidance_embeds=True, **sizes)  # fmt: skip


@pytest.mark.parametrize("activations", ["auto", "dynamic", "none", "static"])
def test_activations_without_a_scale_are_left_in_full_precision(activations, tmp_path):
    float8.save({"a.weight": weight(4, 4, granularity="tensor", activations=activations)}, tmp_path, "comfy")
    conf = json.loads(bytes(raw(tmp_path / "model.safetensors")[0]["a.comfy_quant"].tolist()))
    assert conf.get("full_precision_matrix_mult", False) == (activations != "static")
    assert float8.load(tmp_path)["a.weight"].recipe.activations == activations.replace("dynamic", "auto")


def test_flux_gets_its_original_names(tmp_path):
    float8.quantize_(model := flux(), Recipe("tensor"), lambda *_: True)
    float8.save(model, tmp_path, "comfy", requantize=True)
    state, convert = float8.load(tmp_path), diffusers.loaders.single_file_utils.convert_flux_transformer_checkpoint_to_diffusers  # fmt: skip
    assert state["single_blocks.1.linear1.weight"].recipe == Recipe("tensor")
    loaded = float8.from_pretrained(tmp_path).state_dict()
    # diffusers' own converter knows only the full width of single blocks.
    theirs = convert({key: w + 0 for key, w in state.items() if not key.startswith("single_blocks")} | _wide_single_block())  # fmt: skip
    for name, w in model.state_dict().items():
        assert type(loaded[name]) is type(w) and relative_error(loaded[name] + 0, w + 0) < 0.04
        if not name.startswith("single"):
            assert_equal(loaded[name] + 0, theirs[name])


def _wide_single_block():
    layers = {"modulation.lin": 1, "linear1": 7 * 3072, "linear2": 1}
    block = {f"{layer}.{leaf}": torch.empty(rows) for layer, rows in layers.items() for leaf in ("weight", "bias")}
    block |= {f"norm.{each}_norm.scale": torch.empty(1) for each in ("query", "key")}
    return {f"single_blocks.0.{key}": value for key, value in block.items()}


def sd3():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "joint_attention_dim": 16, "caption_projection_dim": 16}
    return diffusers.SD3Transformer2DModel(num_layers=1, pooled_projection_dim=16, pos_embed_max_size=8, **sizes)


def clip():
    return torch.nn.ModuleDict({"transformer": torch.nn.ModuleDict({"resblocks": torch.nn.Sequential(torch.nn.Linear(8, 8))})})  # fmt: skip


@pytest.mark.parametrize(("build", "advice"), [(sd3, "Save the model itself"), (clip, "dense")])
def test_what_comfyui_would_misread_is_marked_for_it_to_refuse(build, advice, tmp_path):
    float8.quantize_(model := build(), Recipe("tensor"))
    with pytest.raises(ValueError, match=f"ComfyUI drops the scales .*{advice}"):
        float8.save(model.state_dict(), tmp_path / "model.safetensors", "comfy")
    float8.save(model, file := tmp_path / "model.safetensors", "comfy", reader="float8")
    assert "layers" not in json.loads(raw(file)[1]["_quantization_metadata"])
    float8.load_(loaded := build(), file)
    assert_same_state(loaded.state_dict(), model.state_dict())


def test_joined_layers_are_rounded_again_only_on_request(tmp_path):
    float8.quantize_(model := flux(), Recipe("tensor"))
    for source in (model, model.state_dict()):
        with pytest.raises(ValueError, match="requantize=True"):
            float8.save(source, file := tmp_path / "flux.safetensors", "comfy")
        float8.save(source, file, "comfy", requantize=True)
        assert float8.load(file)["double_blocks.0.img_attn.qkv.weight"].recipe == Recipe("tensor")


def test_a_model_that_joins_nothing_keeps_its_bytes(tmp_path):
    float8.quantize_(model := DENOISERS["wan"](), Recipe("tensor"))
    with pytest.raises(ValueError, match=r"does not know this model under diffusers' names\. Save the model itself"):
        float8.save(model.state_dict(), tmp_path, "comfy")
    float8.save(model, tmp_path / "saved", "comfy")
    float8.save(model, tmp_path / "native")
    assert main(["convert", str(tmp_path / "native"), str(tmp_path / "converted"), "--format", "comfy"]) == 0
    assert main(["convert", str(tmp_path / "converted"), str(tmp_path / "twice"), "--format", "comfy"]) == 0
    for folder in ("saved", "converted", "twice"):
        assert "head.modulation" in float8.load(tmp_path / folder)
        float8.load_(loaded := DENOISERS["wan"](), tmp_path / folder)
        assert_same_state(loaded.state_dict(), model.state_dict())
