"""The names that trainers give to layers. diffusers' converters say where each one belongs."""

import copy
from unittest import mock

import diffusers
import pytest
import torch
from denoisers import DENOISERS, flux_pipeline, original_layout, random_lora
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

import float8

STYLES = {
    "kohya": lambda layer, part: f"lora_unet_{layer.replace('.', '_')}.{part}",
    "ai-toolkit": lambda layer, part: f"diffusion_model.{layer}.{part}".replace("_down", "_A").replace("_up", "_B"),
}


def converted(model, original):
    convert = SINGLE_FILE_LOADABLE_CLASSES[type(model).__name__]["checkpoint_mapping_fn"]
    prefix = "model.diffusion_model." if isinstance(model, diffusers.UNet2DConditionModel) else ""
    # FLUX.1's converter has the real model's width built in.
    with mock.patch("torch.split", lambda tensor, sizes, dim: tensor.split([size * 64 // 3072 for size in sizes])):
        return convert(checkpoint={prefix + key: value for key, value in original.items()}, config=model.config)


def changes(model, lora, **options):
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    float8.apply_lora_(model, lora, **options)
    return {name: parameter.detach() - before[name] for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("family", DENOISERS)
def test_every_parameter_under_its_original_name(family, style):
    model, key_of, lora, wanted = DENOISERS[family](), STYLES[style], {}, {}
    for key, tensor in original_layout(model).items():
        layer, _, leaf = key.rpartition(".")
        wanted[key] = torch.randn_like(tensor)
        if leaf == "weight" and tensor.ndim > 1:
            up, down = torch.randn(len(tensor), 2, *[1] * (tensor.ndim - 2)), torch.randn(2, *tensor.shape[1:])
            parts = {"lora_up.weight": up, "lora_down.weight": down, "alpha": torch.tensor(1)}
            lora |= {key_of(layer, part): value for part, value in parts.items()}
            wanted[key] = (up.flatten(1) @ down.flatten(1)).view(tensor.shape) / 2
        elif key != "pos_embed":  # a buffer
            named = layer if leaf in ("weight", "bias", "scale") else key
            lora[key_of(named, "diff_b" if leaf == "bias" else "diff")] = wanted[key]
    actual, expected = changes(model, lora), converted(model, wanted)
    torch.testing.assert_close(actual, {name: expected[name] for name in actual})


def test_xlabs():
    model, lora = DENOISERS["flux"](), {}
    outputs = {"qkv_lora1": 192, "qkv_lora2": 192, "proj_lora1": 64, "proj_lora2": 64}
    layers = {f"double_blocks.1.processor.{name}": rows for name, rows in outputs.items()}
    for layer, rows in (layers | {"single_blocks.0.processor.qkv_lora": 192}).items():
        lora |= {f"{layer}.down.weight": torch.randn(2, 64), f"{layer}.up.weight": torch.randn(rows, 2)}
    expected = changes(copy.deepcopy(model), diffusers.FluxPipeline.lora_state_dict(dict(lora)))
    assert sum(bool(change.any()) for change in expected.values()) == 11
    torch.testing.assert_close(changes(model, lora), expected)


def test_other_spellings():
    wan, unet, table = DENOISERS["wan"](), DENOISERS["sdxl"](), torch.randn(1, 6, 48)
    assert float8.apply_lora_(wan, {"diffusion_model.blocks.1.diff_m": table}) == ["blocks.1.scale_shift_table"]
    attention = "mid_block.attentions.0.transformer_blocks.0.attn1"
    for layer, name in (("to_q_lora", "to_q"), ("to_out_lora", "to_out.0")):
        parts = {"up": torch.ones(64, 1), "down": torch.ones(1, 64)}
        lora = {f"unet.{attention}.processor.{layer}.{part}.weight": value for part, value in parts.items()}
        assert float8.apply_lora_(unet, lora) == [f"{attention}.{name}.weight"]
    fused = {f"lycoris_{attention.replace('.', '_')}_to_qkv.diff": torch.ones(192, 64)}
    assert float8.apply_lora_(unet, fused) == [f"{attention}.to_{each}.weight" for each in "qkv"]


@pytest.mark.parametrize(
    ("clip", "t5"),
    [
        ("lora_te1_text_model_encoder_layers_0_mlp_fc1", "lora_te3_encoder_block_0_layer_0_SelfAttention_k"),
        ("lora_te_text_model_encoder_layers_0_mlp_fc1", "lora_te2_encoder_block_0_layer_0_SelfAttention_k"),
        ("text_encoder.text_model.encoder.layers.0.mlp.fc1", "text_encoder_2.encoder.block.0.layer.0.SelfAttention.k"),
    ],
)
def test_a_pipeline_gives_each_model_its_keys(clip, t5):
    pipeline, lora = flux_pipeline(), {"lora_unet_img_in.diff": torch.ones(64, 16)}
    lora |= {f"{clip}.diff": torch.ones(64, 32), f"{t5}.diff": torch.ones(128, 32)}
    weight = pipeline.text_encoder_2.encoder.block[0].layer[0].SelfAttention.k.weight
    before = weight.clone()
    assert sorted(name.replace("text_model.", "") for name in float8.set_loras(pipeline, lora)) == [
        "text_encoder.encoder.layers.0.mlp.fc1.weight",
        "text_encoder_2.encoder.block.0.layer.0.SelfAttention.k.weight",
        "transformer.x_embedder.weight",
    ]
    torch.testing.assert_close(weight, before + 1)
    float8.set_loras(pipeline, [])
    assert torch.equal(weight, before)


def test_a_pipeline_and_its_denoiser_give_the_same_bytes():
    pipeline = flux_pipeline()
    float8.quantize_(pipeline)
    alone, lora = copy.deepcopy(pipeline.transformer), random_lora(pipeline.transformer, "transformer.")
    float8.set_loras(pipeline, lora)
    float8.apply_lora_(alone, lora)
    assert all(map(torch.equal, alone.parameters(), pipeline.transformer.parameters()))


def test_another_architecture_goes_through_its_pipelines_converter(monkeypatch):
    sizes = {"dim": 32, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 16, "axes_dims": [8, 4, 4]}
    model = diffusers.ZImageTransformer2DModel(n_layers=1, n_refiner_layers=1, **sizes)
    monkeypatch.delitem(float8.names.denoisers.DENOISERS, "ZImageTransformer2DModel")
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer"))
    pipeline = diffusers.ZImagePipeline(diffusers.FlowMatchEulerDiscreteScheduler(), transformer=model, **absent)
    up, down, weight = torch.randn(32, 2), torch.randn(2, 32), model.layers[0].attention.to_out[0].weight
    parts = {"lora_up.weight": up, "lora_down.weight": down, "alpha": torch.tensor(1.0)}
    lora = {f"lora_unet_layers_0_attention_out.{part}": value for part, value in parts.items()}
    before = weight.clone()
    float8.set_loras(pipeline, lora)
    torch.testing.assert_close(weight, before + up @ down / 2)

    def drop_a_layer(tensors):
        return {key.replace("_out", "_to_out_0"): value for key, value in tensors.items() if "_out" in key}

    lora |= {key.replace("_out", "_odd"): value for key, value in lora.items()}
    with mock.patch.object(pipeline, "lora_state_dict", drop_a_layer), pytest.raises(ValueError, match="match no"):
        float8.set_loras(pipeline, lora)


def test_a_model_that_a_pipeline_holds_twice():
    model, scheduler = DENOISERS["wan"](), diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.WanPipeline(None, None, None, scheduler, transformer=model, transformer_2=model)
    before = model.proj_out.bias.clone()
    float8.set_loras(pipeline, {"transformer.proj_out.diff_b": torch.ones_like(before)})
    torch.testing.assert_close(model.proj_out.bias, before + 1)


def test_a_layer_under_two_names_is_not_merged_twice():
    lora = {"transformer.x_embedder.diff": torch.ones(64, 16), "lora_unet_img_in.diff_b": torch.ones(64)}
    model = DENOISERS["flux"]()
    assert len(float8.apply_lora_(model, lora)) == 2
    with pytest.raises(ValueError, match=r"both transformer\.x_embedder and lora_unet_img_in"):
        float8.apply_lora_(model, lora | {"lora_unet_img_in.diff": torch.ones(64, 16)})


def test_strict_false_leaves_out_whole_layers_and_says_so():
    model = DENOISERS["flux"]()
    lora = {"x_embedder.diff": torch.ones(64, 16), "proj_out.diff": torch.ones(16, 64), "proj_out.odd": torch.ones(1)}
    lora |= {f"lora_te1_layers_{i}.diff": torch.ones(1) for i in range(1000)}
    with pytest.raises(ValueError, match=r"and 996 more\. strict=False"):
        float8.apply_lora_(model, lora)
    with pytest.warns(UserWarning, match="and 997 more. They are left out"):
        assert float8.apply_lora_(model, lora, strict=False) == ["x_embedder.weight"]
