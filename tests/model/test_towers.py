"""A multimodal language model's towers stay dense, unless they are asked for."""

import pytest
import torch
from architectures import transformers
from served_architectures import build

import float8
from float8 import Float8Tensor, Recipe
from float8.cli import main


def fp8_names(state):
    return {name for name, tensor in state.items() if isinstance(tensor, Float8Tensor)}


def quantized_on_meta(class_name):
    cls = getattr(transformers, class_name)
    with torch.device("meta"):
        config = cls.config_class()
        config.get_text_config().pad_token_id = None  # Some default ones lie outside the vocabulary.
        model = cls(config)
    float8.quantize_(model)
    return fp8_names(model.state_dict())


@pytest.mark.parametrize(
    ("family", "body"),
    [
        ("Llava", "model.language_model."),
        ("Idefics3", "model.text_model."),
        ("Qwen2Audio", ".language_model."),
        ("Llama4", "language_model."),
    ],
)
def test_only_the_language_model_is_quantized(family, body):
    names = quantized_on_meta(f"{family}ForConditionalGeneration")
    assert names and all(body in f".{name}" for name in names)


@pytest.mark.parametrize(("class_name", "tower"), [("CLIPModel", "vision_model."), ("WhisperModel", "encoder.")])
def test_a_model_that_is_little_but_its_towers_has_them_quantized(class_name, tower):
    assert any(name.startswith(tower) for name in quantized_on_meta(class_name))


def test_only_a_glob_with_its_name_takes_a_tower():
    model = build("qwen3_vl_moe")
    report = float8.quantize_(model, overrides={"*attn*proj": Recipe("tensor")})
    assert "tower (visual)" in str(report) and not fp8_names(model.model.visual.state_dict())
    float8.quantize_(model, overrides={"*.visual": Recipe()})
    linear = {f"{name}.weight" for name, each in model.model.visual.named_modules() if type(each) is torch.nn.Linear}
    assert fp8_names(model.model.visual.state_dict()) == linear


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("is_included", [True, False])
def test_the_command_line_chooses_alike(has_config, is_included, tmp_path):
    (model := build("qwen3_vl_moe")).save_pretrained(tmp_path / "dense")
    if not has_config:
        (tmp_path / "dense/config.json").unlink()
    options = ["--include", "*.visual"] if is_included else []
    assert main(["quantize", str(tmp_path / "dense"), str(tmp_path / "out"), *options]) == 0
    float8.quantize_(model, overrides={"*.visual": Recipe()} if is_included else {})
    stored, expected = fp8_names(float8.load(tmp_path / "out")), fp8_names(model.state_dict())
    assert {name for name in stored if "visual" in name} == {name for name in expected if "visual" in name}
