"""diffusers' models and pipelines on disk: its own loading and saving, single files, and the command line."""

import json
import pickle

import diffusers
import pytest
import safetensors.torch
import torch
from denoisers import DENOISERS, flux_pipeline, fp8_flux, offload_dense_to_disk, original_layout, run_flux
from diffusers import FluxTransformer2DModel
from diffusers.quantizers import PipelineQuantizationConfig
from support import assert_equal, assert_same_storage, run_python

import float8
from float8 import Float8Config, Float8Tensor, Recipe
from float8.cli import main

NO_TOKENIZERS = {"tokenizer": None, "tokenizer_2": None}


def assert_same_model(actual, expected):
    assert type(actual) is type(expected)
    for name, tensor in expected.state_dict().items():
        own = actual.state_dict()[name]
        assert (type(own), own.dtype) == (type(tensor), tensor.dtype), name
        assert_same_storage(own, tensor) if isinstance(tensor, Float8Tensor) else assert_equal(own, tensor)


def assert_same_pipeline(actual, expected):
    for name in ("transformer", "text_encoder", "text_encoder_2", "vae"):
        assert_same_model(getattr(actual, name), getattr(expected, name))


@pytest.fixture
def t5_is_large(monkeypatch):
    monkeypatch.setattr("float8.model.pipelines.LARGE_TEXT_ENCODER", 30_000)


@pytest.mark.parametrize("family", ["flux", "wan", "sdxl"])
def test_float8_config_gives_what_quantize_does(family, device, tmp_path):
    (cls := type(dense := DENOISERS[family]())).save_pretrained(dense, tmp_path, max_shard_size="300KB")
    options = {"recipe": Recipe("block"), "convolutions": True}
    config = Float8Config(**options)
    loaded = cls.from_pretrained(tmp_path, quantization_config=config, dtype=torch.bfloat16, device_map=device)
    float8.quantize_(expected := cls.from_pretrained(tmp_path, dtype=torch.bfloat16).to(device), **options)
    assert_same_model(pickle.loads(pickle.dumps(loaded)), expected)
    assert_same_model(loaded.half(), expected.half())


@pytest.mark.parametrize(
    "options",
    [{}, {"max_shard_size": "20KB"}, {"safe_serialization": False}, {"max_shard_size": "200KB", "variant": "fp8"}],
)
def test_save_pretrained_over_the_dense_model(options, tmp_path):
    DENOISERS["flux"]().save_pretrained(tmp_path, **options | {"max_shard_size": "500KB"})
    (model := fp8_flux()).save_pretrained(tmp_path, **options)
    variant = options.get("variant")
    assert_same_model(FluxTransformer2DModel.from_pretrained(tmp_path, variant=variant), model)
    assert_same_model(loaded := float8.from_pretrained(tmp_path, variant=variant), model)
    loaded.dequantize().save_pretrained(tmp_path / "dense")
    assert "quantization_config" not in json.loads((tmp_path / "dense/config.json").read_text())


def test_a_save_that_cannot_work_deletes_nothing(tmp_path):
    (model := DENOISERS["flux"]()).save_pretrained(tmp_path, max_shard_size="500KB")
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    float8.quantize_(model.transformer_blocks)
    with pytest.raises(RuntimeError, match=r"Use float8\.save"):
        model.save_pretrained(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files
    offload_dense_to_disk(model := DENOISERS["flux"](), "cpu", tmp_path / "offload")
    with pytest.raises(ValueError, match="offloaded to disk"):
        float8.save(model, tmp_path)


def test_diffusers_fills_every_weight_or_raises(tmp_path):
    float8.save(model := fp8_flux(), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    device_map = dict.fromkeys(dict(model.named_children()), "cpu") | {"transformer_blocks": "disk"}
    with pytest.warns(UserWarning, match="stores offloaded weights densely"):
        offloaded = FluxTransformer2DModel.from_pretrained(
            tmp_path, device_map=device_map, offload_folder=tmp_path / "o"
        )
    torch.testing.assert_close(run_flux(offloaded), run_flux(model))
    for layers, cause in (
        (1, "no place for the fp8 weights transformer_blocks.1"),
        (3, "it lacks transformer_blocks.2"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config | {"num_layers": layers}))
        with pytest.raises(ValueError, match=cause):
            FluxTransformer2DModel.from_pretrained(tmp_path)


def test_diffusers_alone_is_enough(tmp_path):
    float8.save(fp8_flux(), tmp_path)
    program = f"""
        import sys
        sys.modules["transformers"] = sys.modules["peft"] = None
        from float8 import Float8Config
        from diffusers import FluxTransformer2DModel
        print(type(FluxTransformer2DModel.from_pretrained({str(tmp_path)!r}).context_embedder.weight).__name__)
    """
    assert run_python(program) == "Float8Tensor"


@pytest.mark.parametrize("family", DENOISERS)
def test_a_single_file_in_the_original_layout(family, tmp_path):
    model = DENOISERS[family]().bfloat16()
    state = {f"model.diffusion_model.{key}": value for key, value in original_layout(model).items()}
    matrices = [key for key, value in state.items() if value.ndim == 2 and key.endswith(".weight")]
    state |= {key: float8.quantize(state[key], Recipe("tensor")) for key in matrices}
    state = {key: value.float() if "norm" in key and value.ndim == 1 else value for key, value in state.items()}
    float8.save(state | {"vae.scale": torch.ones(1)}, file := tmp_path / "fp8.safetensors", format="comfy")
    model.save_config(tmp_path / "pipeline" / ("unet" if family == "sdxl" else "transformer"))

    loaded = float8.from_pretrained(file, model_class=type(model), config=tmp_path / "pipeline")
    scales = []
    for name, parameter in model.named_parameters():
        own = loaded.get_parameter(name)
        assert own.dtype == torch.bfloat16 or family == "wan"
        if parameter.ndim == 2 and name.endswith(".weight"):
            assert (own.dequantize() - parameter).norm() < 0.035 * parameter.norm()
            scales.append(own.scale.data_ptr())
        else:
            assert torch.equal(own, parameter)
    assert len(set(scales)) == len(scales), "a write to q would rescale k and v"
    assert loaded.dtype == torch.bfloat16 and not loaded.training

    del state[matrices[0]]
    float8.save(state, file, format="comfy")
    with pytest.raises(ValueError, match="it lacks"):
        float8.from_pretrained(file, model_class=type(model), config=model.config)


def test_what_a_single_file_needs_is_named(tmp_path, monkeypatch):
    float8.save(model := fp8_flux(), file := tmp_path / "flux.safetensors", format="comfy", requantize=True)
    with pytest.raises(ValueError, match="pass model_class and config"):
        float8.from_pretrained(file)
    with pytest.raises(FileNotFoundError, match=r"has no transformer/config\.json or config\.json"):
        float8.from_pretrained(file, model_class=type(model), config=tmp_path)
    with pytest.raises(TypeError, match="takes no device_map"):
        float8.from_pretrained(file, model_class=type(model), config=model.config, device_map="auto")
    model.save_config(tmp_path / "config")
    with pytest.raises(ValueError, match=r"use float8\.from_pretrained"):
        type(model).from_single_file(str(file), config=str(tmp_path / "config"), quantization_config=Float8Config())
    loaded = float8.from_pretrained(file, config=tmp_path / "config/config.json", dtype=torch.float16)
    assert run_flux(loaded).dtype == torch.float16


def test_a_text_encoder_in_a_single_file(tmp_path):
    float8.quantize_(t5 := flux_pipeline().text_encoder_2)
    float8.save(t5, file := tmp_path / "t5.safetensors")
    assert_same_model(float8.from_pretrained(file, model_class=type(t5), config=t5.config), t5)


def test_a_pipeline_is_quantized_saved_and_opened(tmp_path, t5_is_large):
    pipeline = flux_pipeline().to(torch.bfloat16)
    pipeline.save_pretrained(dense := tmp_path / "dense")
    report = float8.quantize_(pipeline, overrides={"transformer.x_embedder": None})
    assert {each.name.partition(".")[0] for each in report.weights} == {"transformer", "text_encoder_2"}
    float8.save(pipeline, tmp_path / "saved")
    pipeline.save_pretrained(tmp_path / "pretrained")
    assert main(["quantize", str(dense), str(tmp_path / "command"), "--exclude", "transformer.x_embedder"]) == 0
    assert main(["convert", str(tmp_path / "command"), str(tmp_path / "converted")]) == 0
    for folder in ("saved", "pretrained", "command", "converted"):
        assert_same_pipeline(float8.from_pretrained(tmp_path / folder, **NO_TOKENIZERS), pipeline)

    options = NO_TOKENIZERS | {"dtype": torch.bfloat16}
    assert_same_pipeline(diffusers.DiffusionPipeline.from_pretrained(tmp_path / "saved", **options), pipeline)
    mapping = {"transformer": Float8Config(overrides={"x_embedder": None}), "text_encoder_2": Float8Config()}
    options["quantization_config"] = PipelineQuantizationConfig(quant_mapping=mapping)
    assert_same_pipeline(diffusers.DiffusionPipeline.from_pretrained(dense, **options), pipeline)
    float8.dequantize_(pipeline)
    assert not any(isinstance(each, Float8Tensor) for each in pipeline.text_encoder_2.parameters())


def test_a_pipeline_on_the_hub(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    root, commit = tmp_path / "models--someone--flux", "a" * 40
    float8.quantize_(pipeline := flux_pipeline())
    float8.save(pipeline, root / "snapshots" / commit)
    (root / "refs").mkdir()
    (root / "refs/main").write_text(commit)
    assert_same_pipeline(float8.from_pretrained("someone/flux", local_files_only=True, **NO_TOKENIZERS), pipeline)
    float8.save(pipeline.transformer, file := tmp_path / "one.safetensors")
    loaded = float8.from_pretrained(file, model_class=FluxTransformer2DModel, config="someone/flux")
    assert_same_model(loaded, pipeline.transformer)
    with pytest.raises(FileNotFoundError, match="as in someone/flux/transformer"):
        float8.load("someone/flux")
    assert main(["inspect", str(root / "snapshots" / commit), "--json"]) == 0
    formats = {name: each["format"] for name, each in json.loads(capsys.readouterr().out)["components"].items()}
    assert formats == {"transformer": "native"} | dict.fromkeys(("text_encoder", "text_encoder_2", "vae"), "dense")


@pytest.mark.parametrize("max_shard_size", ["1GB", "20KB"])
def test_a_variant_is_the_one_that_is_opened(max_shard_size, tmp_path):
    plain, variant = (flux_pipeline().text_encoder_2 for _ in range(2))
    plain.save_pretrained(tmp_path)
    variant.save_pretrained(tmp_path, variant="ema", max_shard_size=max_shard_size)
    assert_same_model(float8.from_pretrained(tmp_path, variant="ema"), variant)
    assert_same_model(float8.from_pretrained(tmp_path), plain)
    with pytest.raises(FileNotFoundError, match="has no variant 'fp16'"):
        float8.from_pretrained(tmp_path, variant="fp16")


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_the_config_is_what_diffusers_expects_of_a_quantizer(dtype, tmp_path):
    (model := DENOISERS["qwen"]()).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=Float8Config(), torch_dtype=dtype)
    assert loaded.config["_pre_quantization_dtype"] == loaded.dtype == (dtype or torch.float32)
    assert loaded.config["quantization_config"].to_diff_dict() == {"quant_method": "float8"}


def early_unet():
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    return diffusers.UNet2DModel(block_out_channels=[64], layers_per_block=1, **blocks)


def early_vae():
    """diffusers also has a converter for this class, which is not the one that such a file needs."""
    return diffusers.AutoencoderKL(block_out_channels=[64])


@pytest.mark.parametrize("build", [early_unet, early_vae])
def test_the_attention_names_of_diffusers_first_releases(build, tmp_path):
    (dense := build()).save_pretrained(old := tmp_path / "old")
    state = dense.state_dict()
    for new_name, old_name in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        state = {key.replace(f".{new_name}.", f".{old_name}."): tensor for key, tensor in state.items()}
    safetensors.torch.save_file(state, old / "diffusion_pytorch_model.safetensors")

    assert_same_model(float8.from_pretrained(old), dense)
    float8.load_(loaded := build(), old)
    assert_same_model(loaded, dense)
    assert float8.load(old).keys() == state.keys()

    assert not main(["quantize", str(old), str(tmp_path / "fp8")])
    float8.quantize_(dense)
    assert any(".to_q." in name for name, w in dense.named_parameters() if isinstance(w, Float8Tensor))
    for library in float8, type(dense):
        assert_same_model(library.from_pretrained(tmp_path / "fp8"), dense)
