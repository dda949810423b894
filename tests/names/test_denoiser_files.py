"""Files and LoRAs under original names, for a denoiser of each kind of link."""

import json

import diffusers
import pytest
import torch
from denoisers import DENOISERS, original_layout
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import relative_error

import float8
from float8 import Float8Tensor, Recipe
from float8.metadata import CheckpointError

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
MODELS = {
    "z_image": lambda: diffusers.ZImageTransformer2DModel(dim=64, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=32, axes_dims=[8, 12, 12]),
    "ideogram4": lambda: diffusers.Ideogram4Transformer2DModel(in_channels=16, num_layers=1, intermediate_size=96, adaln_dim=32, llm_features_dim=64, mrope_section=(4, 2, 2), **HEADS),
    "h3": lambda: diffusers.MiniMaxH3Transformer3DModel(num_attention_heads=2, attention_head_dim=128, hidden_size=64, num_layers=1, num_refiner_layers=1, ffn_dim=64, text_dim=32, time_embed_hidden_dim=64, time_embed_dim=32),
    "ltx2": lambda: diffusers.LTX2VideoTransformer3DModel(cross_attention_dim=32, audio_num_attention_heads=2, num_layers=1, audio_attention_head_dim=8, audio_cross_attention_dim=16, caption_channels=32, cross_attn_mod=True, audio_cross_attn_mod=True, **HEADS),
    "ovis": lambda: diffusers.OvisImageTransformer2DModel(num_layers=1, num_single_layers=1, joint_attention_dim=32, axes_dims_rope=(4, 4, 8), **HEADS),
    "stable_audio": lambda: diffusers.StableAudioDiTModel(num_layers=1, num_key_value_attention_heads=1, cross_attention_dim=16, cross_attention_input_dim=16, global_states_input_dim=16, **HEADS),
    "stable_audio_3": lambda **options: diffusers.StableAudio3DiTModel(embed_dim=64, depth=1, num_heads=1, cond_token_dim=64, global_cond_dim=16, **options),
    "hunyuan_dit": lambda: diffusers.HunyuanDiT2DModel(in_channels=4, patch_size=2, num_layers=1, hidden_size=32, cross_attention_dim=16, cross_attention_dim_t5=16, pooled_projection_dim=16, **HEADS),
    "qwen_edit": lambda: diffusers.QwenImageTransformer2DModel(num_layers=1, joint_attention_dim=32, axes_dims_rope=(4, 4, 8), zero_cond_t=True, **HEADS),
}  # fmt: skip


def build(name):
    model = MODELS[name]()
    for parameter in model.parameters():
        parameter.data.normal_()  # or all norms would be alike
    return model


@pytest.mark.parametrize("name", MODELS)
def test_an_export_has_the_original_names_and_comes_back(name, tmp_path):
    float8.quantize_(model := build(name))
    reader = "other" if name in ("ltx2", "stable_audio", "stable_audio_3") else "comfyui"
    float8.save(model, file := tmp_path / "fp8.safetensors", "comfy", requantize=True, reader=reader)
    state, stored = model.state_dict(), float8.load(file)
    for key, wanted in original_layout(model, {key: each + 0 for key, each in state.items()}).items():
        assert stored[key].shape == wanted.shape and relative_error(stored[key] + 0, wanted) < 0.04

    prefixed = {f"model.diffusion_model.{key}": each for key, each in load_file(file).items()}
    save_file(prefixed | {"vae.scale": torch.ones(1)}, whole := tmp_path / "whole.safetensors")
    float8.load_(loaded := build(name), whole)
    for other in (loaded, float8.from_pretrained(file, model_class=type(model), config=model.config)):
        for key, own in other.state_dict().items():
            assert type(own) is type(state[key]) and relative_error(own + 0, state[key] + 0) < 0.04


@pytest.mark.parametrize("name", MODELS)
def test_a_lora_under_the_original_names(name):
    model, lora = build(name), {}
    wanted = original_layout(model)
    for key, weight in wanted.items():
        if key.endswith(".weight") and weight.ndim == 2 and "timestep_features" not in key:
            up, down, layer = torch.randn(len(weight), 2), torch.randn(2, weight.shape[1]), key.removesuffix("weight")
            lora |= {f"diffusion_model.{layer}lora_B.weight": up, f"diffusion_model.{layer}lora_A.weight": down}
            wanted[key] = weight + up @ down
    float8.apply_lora_(model, lora)
    torch.testing.assert_close(original_layout(model), wanted)


def test_ltx_23_has_names_that_diffusers_converter_lacks():
    assert "audio_prompt_adaln_single.linear.weight" in original_layout(build("ltx2"))


@pytest.mark.parametrize(("is_differential", "order"), [(True, [0, 3, 1, 4, 2]), (False, [0, 1, 2])])
def test_stable_audio_3_has_its_attention_in_another_order(is_differential, order, tmp_path):
    model, layer = (
        MODELS["stable_audio_3"](use_differential_attention=is_differential),
        "transformer.layers.0.self_attn",
    )
    runs = torch.arange(len(order)).repeat_interleave(64)[:, None].expand(-1, 64).float()
    stored = original_layout(model) | {f"model.model.{layer}.to_qkv.weight": runs.contiguous()}
    others = {"pretransform.model.bottleneck.bias": torch.ones(1), "conditioner.conditioners.x": torch.ones(1)}
    save_file(stored | others, file := tmp_path / "model.safetensors")
    float8.load_(model, file)
    float8.apply_lora_(model, {f"diffusion_model.{layer}.to_qkv.diff": 9 * runs})
    assert model.transformer_blocks[0].self_attn.to_qkv.weight[::64, 0].tolist() == [10 * run for run in order]


def test_cosmos_is_read_without_what_training_left(tmp_path):
    sizes = {"num_layers": 1, "text_embed_dim": 16, "adaln_lora_dim": 8, "extra_pos_embed_type": None}
    model, loaded = (diffusers.CosmosTransformer3DModel(**sizes, **HEADS) for _ in range(2))
    left = (
        "accum_iteration",
        "pos_embedder.seq",
        "t_embedding_norm._extra_state",
        "blocks.0.self_attn.q_norm._extra_state",
    )
    stored = original_layout(model) | {key: torch.zeros(1) for key in left}
    save_file({f"net.{key}": each for key, each in stored.items()}, file := tmp_path / "model.safetensors")
    float8.load_(loaded, file)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("adapter", ["", ".default"], ids=["stacked", "diffsynth"])
def test_h3_loras_agree_with_diffusers(adapter):
    ours, theirs = build("h3"), build("h3")
    theirs.load_state_dict(ours.state_dict())
    lora = {}
    for layer, (outputs, inputs) in {"attn.qkv_proj": (768, 64), "mlp.fc1": (128, 64)}.items():
        lora[f"blocks.0.{layer}.lora_A{adapter}.weight"] = torch.randn(2, inputs)
        lora[f"blocks.0.{layer}.lora_B{adapter}.weight"] = torch.randn(outputs, 2)
    float8.apply_lora_(ours, lora)
    float8.apply_lora_(theirs, diffusers.loaders.lora_conversion_utils._convert_non_diffusers_minimax_h3_lora_to_diffusers(lora))  # fmt: skip
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_name_that_could_be_either_sides_is_refused():
    with pytest.raises(ValueError, match=r"could mean blocks\.0\.norm2 or blocks\.0\.norm3"):
        float8.apply_lora_(build("hunyuan_dit"), {"blocks.0.norm2.diff": torch.ones(32)})


def test_a_joined_layer_and_its_part_are_not_both_merged():
    lora = {"layers.0.attention.qkv.diff": torch.ones(192, 64), "layers.0.attention.to_k.diff": torch.ones(64, 64)}
    with pytest.raises(ValueError, match="has both"):
        float8.apply_lora_(build("z_image"), lora)


def test_comfyui_gets_what_it_cannot_work_out(tmp_path):
    def saved(model):
        float8.save(model, file := tmp_path / "model.safetensors", "comfy")
        return file

    assert "__index_timestep_zero__" in load_file(saved(build("qwen_edit")))
    assert "__index_timestep_zero__" not in load_file(saved(DENOISERS["qwen"]()))
    assert torch.equal(load_file(saved(h3 := build("h3")))["rope.inv_freq"], h3.rope.inv_freq)
    animate = diffusers.WanAnimate2Transformer3DModel(dim=32, ffn_dim=32, text_dim=32, num_heads=2, num_layers=1)
    with safe_open(saved(animate), "pt") as file:
        assert json.loads(file.metadata()["config"]) == {"transformer": {"model_type": "animate2"}}
    with pytest.raises(ValueError, match="needs this model's text connectors"):
        saved(build("ltx2"))


def test_fused_copies_are_left_out_and_embeddings_are_dense(tmp_path):
    (model := DENOISERS["flux"]()).fuse_qkv_projections()
    float8.save(model, file := tmp_path / "model.safetensors", "comfy")
    assert load_file(file).keys() == original_layout(DENOISERS["flux"]()).keys()
    float8.quantize_(model := build("ideogram4"), Recipe("tensor"), lambda *_: True)
    assert isinstance(model.embed_image_indicator.weight, Float8Tensor)
    float8.save(model, file, "comfy", requantize=True)
    assert not isinstance(float8.load(file)["embed_image_indicator.weight"], Float8Tensor)


@pytest.mark.parametrize(
    ("key", "is_passed_over"),
    [
        ("transformer_blocks.0.attn.to_q.weight_quantizer._amax", True),
        ("transformer_blocks.0.attn.to_q.weight_quantizer._scale", True),
        ("transformer_blocks.0.attn.to_q.input_quantizer._amax", True),
        ("transformer_blocks.0.attn.to_q.input_quantizer._pre_quant_scale", False),
        ("__x0__", False),
    ],
)
def test_only_what_changes_no_result_is_passed_over(key, is_passed_over, tmp_path):
    float8.quantize_(model := DENOISERS["qwen"](), Recipe("tensor"))
    float8.save(model, file := tmp_path / "model.safetensors", "comfy")
    save_file(load_file(file) | {key: torch.ones(1)}, other := tmp_path / "other.safetensors")
    if is_passed_over:
        float8.load_(loaded := DENOISERS["qwen"](), other)
        assert all(map(torch.equal, loaded.parameters(), model.parameters()))
    else:
        with pytest.raises(CheckpointError, match=key):
            float8.load_(model, other)


def test_a_marker_that_changes_the_result_is_followed(tmp_path):
    float8.quantize_(edit := build("qwen_edit"), Recipe("tensor"))
    float8.save(edit, file := tmp_path / "edit.safetensors", "comfy")
    earlier_config = dict(edit.config) | {"zero_cond_t": False}
    assert float8.from_pretrained(file, model_class=type(edit), config=earlier_config).config.zero_cond_t
    with pytest.raises(CheckpointError, match="built with zero_cond_t=True"):
        float8.load_(type(edit).from_config(earlier_config), file)
