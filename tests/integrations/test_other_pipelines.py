"""Modular pipelines, ControlNets and sentence-transformers."""

import json

import diffusers
import pytest
import torch
import transformers
from denoisers import DENOISERS, flux_pipeline, random_lora, run_flux

import float8
from float8 import Float8Tensor
from float8.cli import main

MODULAR_INDEX = "modular_model_index.json"


def has_fp8(model):
    return any(isinstance(parameter, Float8Tensor) for parameter in model.parameters())


def modular_pipeline():
    pipeline, parts = diffusers.FluxAutoBlocks().init_pipeline(), flux_pipeline().components
    pipeline.update_components(**{name: parts[name] for name in ("transformer", "text_encoder", "vae", "scheduler")})
    return pipeline


def test_a_modular_pipeline_is_quantized_saved_and_takes_loras(tmp_path):
    float8.quantize_(pipeline := modular_pipeline())
    assert has_fp8(pipeline.transformer) and not has_fp8(pipeline.vae)
    pipeline.vae.half()
    float8.save(pipeline, tmp_path)
    loaded = float8.from_pretrained(tmp_path)
    assert type(loaded) is type(pipeline) and loaded.null_component_names == pipeline.null_component_names
    assert has_fp8(loaded.transformer) and loaded.vae.dtype == torch.float16
    assert torch.equal(run_flux(loaded.transformer), run_flux(pipeline.transformer))

    lora = random_lora(pipeline.transformer, "transformer.")
    float8.set_loras(loaded, lora)
    float8.set_loras(pipeline.transformer, lora)
    assert torch.equal(run_flux(loaded.transformer), run_flux(pipeline.transformer))


def test_the_command_line_points_a_modular_index_at_its_own_folder(tmp_path):
    modular_pipeline().save_pretrained(str(tmp_path / "dense"))
    out = tmp_path / "out"
    assert main(["quantize", str(tmp_path / "dense"), str(out)]) == 0
    assert "dense" not in (out / MODULAR_INDEX).read_text()
    float8.Float8Config()
    (loaded := diffusers.ModularPipeline.from_pretrained(str(out))).load_components()
    assert has_fp8(loaded.transformer) and loaded.vae is not None

    (out / "scheduler/scheduler_config.json").write_text("{")
    with pytest.raises(ValueError, match="scheduler"):
        float8.from_pretrained(out)
    with pytest.raises(TypeError, match="takes no transfomer"):
        float8.from_pretrained(out, transfomer=None)


def test_a_plain_pipeline_opens_as_a_modular_one(tmp_path):
    float8.quantize_(pipeline := flux_pipeline())
    float8.save(pipeline, tmp_path)
    loaded = float8.from_pretrained(tmp_path, model_class=diffusers.ModularPipeline)
    assert isinstance(loaded, diffusers.FluxModularPipeline) and loaded.text_encoder_2 is not None
    assert torch.equal(run_flux(loaded.transformer), run_flux(pipeline.transformer))


def test_a_controlnet_goes_with_its_denoiser(tmp_path):
    parts = flux_pipeline().components
    controlnet = diffusers.FluxControlNetModel(
        num_layers=1, num_single_layers=0, num_attention_heads=1, joint_attention_dim=32
    )
    (pipeline := diffusers.FluxControlNetPipeline(**parts, controlnet=controlnet)).save_pretrained(tmp_path / "dense")
    assert main(["quantize", str(tmp_path / "dense"), str(tmp_path / "out")]) == 0
    float8.quantize_(pipeline)
    loaded = float8.from_pretrained(tmp_path / "out", tokenizer=None, tokenizer_2=None)
    assert has_fp8(controlnet) and has_fp8(loaded.controlnet)
    assert [*map(type, loaded.controlnet.parameters())] == [*map(type, controlnet.parameters())]


def test_no_controlnet_of_a_list_is_lost(tmp_path):
    unet, absent = DENOISERS["sdxl"](), dict.fromkeys(["tokenizer", "tokenizer_2", "text_encoder", "text_encoder_2"])
    nets = [diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(8,)) for _ in range(2)]
    parts = {"vae": flux_pipeline().vae, "unet": unet, "scheduler": diffusers.EulerDiscreteScheduler()}
    float8.quantize_(pipeline := diffusers.StableDiffusionXLControlNetPipeline(controlnet=nets, **parts, **absent))
    with pytest.raises(ValueError, match="list of ControlNets"):
        float8.save(pipeline, tmp_path / "refused")
    pipeline.save_pretrained(str(tmp_path / "saved"))
    assert main(["convert", str(tmp_path / "saved"), str(tmp_path / "out")]) == 0
    assert [*map(has_fp8, float8.from_pretrained(tmp_path / "out", **absent).controlnet.nets)] == [True, True]


def test_a_diffusers_models_config_holds_a_config_object(tmp_path):
    (model := DENOISERS["flux"]()).save_pretrained(tmp_path)
    config = type(model).from_pretrained(tmp_path, quantization_config=float8.Float8Config()).config.quantization_config
    assert config.to_dict() == config.to_diff_dict() == json.loads(config.to_json_string())


def test_a_converter_gets_its_options(tmp_path):
    heads = {"num_attention_heads": 2, "attention_head_dim": 128, "num_layers": 1, "num_refiner_layers": 1}
    sizes = {"hidden_size": 64, "ffn_dim": 64, "text_dim": 32, "time_embed_hidden_dim": 64, "time_embed_dim": 32}
    float8.quantize_(model := diffusers.MiniMaxH3Transformer3DModel(**heads, **sizes))
    state = {key.replace("transformer_blocks", "blocks"): value for key, value in model.state_dict().items()}
    parts = [state.pop(f"blocks.0.attn.to_{each}.weight").dequantize().view(2, 128, 64) for each in "qkv"]
    state["blocks.0.attn.qkv_proj.weight"] = fused = float8.quantize(torch.stack(parts, dim=1).reshape(768, 64))
    float8.save(state, file := tmp_path / "original.safetensors")
    options = {"model_class": type(model), "config": dict(model.config)}
    keys = float8.from_pretrained(file, **options, qkv_layout="interleaved").transformer_blocks[0].attn.to_k.weight
    assert torch.equal(keys.dequantize(), fused.dequantize().view(2, 3, 128, 64)[:, 1].reshape(256, 64))
    with pytest.raises(TypeError, match="takes no qkv, only dtype, qkv_layout"):
        float8.from_pretrained(file, **options, qkv="interleaved")


def test_a_sentence_transformer_is_saved_and_reopened(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    config = transformers.BertConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    transformers.BertModel(config).save_pretrained(dense := str(tmp_path / "dense"))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hi"]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(dense)
    parts = [modules.Transformer(dense), modules.Pooling(64), modules.Dense(64, 32)]
    float8.quantize_(model := library.SentenceTransformer(modules=parts, device="cpu"))
    with pytest.raises(ValueError, match="the model's own save"):
        float8.save(model, tmp_path / "fp8")
    model.save(str(tmp_path / "fp8"), create_model_card=False)
    loaded = library.SentenceTransformer(str(tmp_path / "fp8"), device="cpu")
    assert has_fp8(loaded[0]) and not has_fp8(loaded[2])
    assert (loaded.encode(["hi"]) == model.encode(["hi"])).all()


def test_a_modular_pipeline_opens_by_its_name_on_the_hub(tmp_path):
    float8.quantize_(pipeline := modular_pipeline())
    root, commit = tmp_path / "models--someone--pipeline", "a" * 40
    float8.save(pipeline, root / "snapshots" / commit)
    loaded = float8.from_pretrained("someone/pipeline", revision=commit, cache_dir=tmp_path, local_files_only=True)
    assert has_fp8(loaded.transformer) and loaded.vae is not None
