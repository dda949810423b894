"""What trains: with `Trainer` on fp8 weights, and after `dequantize_`."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from architectures import build, transformers

import float8
from float8 import Float8Config

peft = pytest.importorskip("peft")


def quantized(route, folder, name="llama"):
    model = build(name)
    if route == "Float8Config":
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder, quantization_config=Float8Config())
    float8.quantize_(model)
    if route == "quantize_":
        return model
    if route == "deepcopy":
        return copy.deepcopy(model)
    if route == "pickle":
        return pickle.loads(pickle.dumps(model))
    float8.save(model, folder)
    if route == "from_pretrained":
        return float8.from_pretrained(folder)
    if route == "AutoModel":
        return transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.device("meta" if route == "load_ on meta" else "cpu"):
        target = build(name)
    if route == "load_ into fp8":
        float8.quantize_(target)
    float8.load_(target, folder)
    return target


ROUTES = ["quantize_", "deepcopy", "pickle", "Float8Config", "from_pretrained", "AutoModel"]
ROUTES += ["load_", "load_ on meta", "load_ into fp8"]


def trainer(model, folder, **options):
    options |= {"max_steps": 2, "learning_rate": 0.1, "save_strategy": "no", "report_to": [], "use_cpu": True}
    data = [dict.fromkeys(["input_ids", "labels"], torch.arange(3, 9))]
    return transformers.Trainer(
        model, transformers.TrainingArguments(folder, **options), train_dataset=data, eval_dataset=data
    )


def trained_names(model, folder, **options):
    before = {name: parameter.detach() + 0 for name, parameter in model.named_parameters()}
    trainer(model, folder, **options).train()
    return {name for name, parameter in model.named_parameters() if not torch.equal(parameter, before[name])}


@pytest.mark.parametrize("route", ROUTES)
def test_a_full_fine_tune_is_refused_until_the_weights_are_dense(tmp_path, route):
    model = quantized(route, tmp_path / "model")
    with pytest.raises(
        ValueError, match=r"7 fp8 weights are frozen.*get_peft_model.*dequantize_.*requires_grad_\(False\)"
    ):
        trainer(model, tmp_path)
    float8.dequantize_(model)
    assert trained_names(model, tmp_path) == set(dict(model.named_parameters()))


def test_frozen_embeddings_do_not_hide_a_full_fine_tune(tmp_path):
    model = quantized("quantize_", tmp_path)
    model.get_input_embeddings().requires_grad_(False)
    for each in (model, torch.compile(model)):
        with pytest.raises(ValueError, match="fp8 weights are frozen"):
            trainer(each, tmp_path)


@pytest.mark.parametrize("route", ["quantize_", "Float8Config"])
def test_the_ways_out(tmp_path, route):
    base, config = quantized(route, tmp_path / "model"), peft.LoraConfig(target_modules=["q_proj"])
    wrapped, adapted, unfrozen, head_only = (copy.deepcopy(base) for _ in range(4))
    adapted.add_adapter(copy.deepcopy(config))
    for model in (peft.get_peft_model(wrapped, config), adapted):
        assert {name.split(".")[-3] for name in trained_names(model, tmp_path)} == {"lora_A", "lora_B"}
    unfrozen.requires_grad_(True)
    assert trained_names(unfrozen, tmp_path, optim="adamw_torch") == set(dict(base.named_parameters()))
    head_only.base_model.requires_grad_(False)
    assert trained_names(head_only, tmp_path) == {"lm_head.weight"}
    assert trainer(base.requires_grad_(False), tmp_path).evaluate()["eval_loss"] > 0
    assert base.half().dtype == torch.float16


def test_dequantize_leaves_frozen_what_was_meant_to_be(tmp_path):
    adapted = peft.get_peft_model(quantized("from_pretrained", tmp_path), peft.LoraConfig(target_modules=["q_proj"]))
    float8.dequantize_(adapted)
    assert all(parameter.requires_grad == ("lora_" in name) for name, parameter in adapted.named_parameters())
    frozen = build("llama").requires_grad_(False)
    float8.load_(frozen, tmp_path)
    float8.load_(frozen, tmp_path)
    float8.dequantize_(frozen)
    assert not any(parameter.requires_grad for parameter in frozen.parameters())


@pytest.mark.parametrize("route", ["Float8Config", "from_pretrained", "diffusers"])
def test_a_dequantized_denoiser_trains(tmp_path, route):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    model = diffusers.UNet2DModel(block_out_channels=(32,), layers_per_block=1, **blocks)
    if route != "Float8Config":
        float8.quantize_(model)
    model.save_pretrained(tmp_path)
    options = {"quantization_config": Float8Config()} if route == "Float8Config" else {}
    model = (float8 if route == "from_pretrained" else type(model)).from_pretrained(tmp_path, **options)
    assert any(isinstance(parameter, float8.Float8Tensor) for parameter in model.parameters())
    float8.dequantize_(model)
    model(torch.randn(1, 3, 8, 8), 1).sample.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_the_check_does_not_keep_a_model_alive():
    float8.quantize_(model := build("llama"))
    gc.collect()
    layers = weakref.ref(model.model.layers)
    del model
    assert layers() is None
