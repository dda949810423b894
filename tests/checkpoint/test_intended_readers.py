"""A save that its reader would refuse or misread raises, and names the way out."""

import json

import pytest
import torch
from architectures import transformers
from checkpoint_support import assert_same_state, contents, raw, tiny
from support import assert_equal

import float8
from float8 import Recipe
from float8.cli import main

CT = "compressed-tensors"


def fp8_llama():
    float8.quantize_(model := tiny("llama"))
    return model


@pytest.mark.parametrize("format", ["native", CT])
@pytest.mark.parametrize("part", ["wrapper", "base"])
def test_unmerged_adapters(part, format, tmp_path):
    peft = pytest.importorskip("peft")
    tuned = peft.get_peft_model(base := fp8_llama(), peft.LoraConfig(target_modules=["q_proj"]))
    model = tuned if part == "wrapper" else base
    for save in (lambda: float8.save(model, tmp_path, format), lambda: base.save_pretrained(tmp_path)):
        with pytest.raises(ValueError, match=r"has adapters in it.*merge_and_unload"):
            save()
        assert not contents(tmp_path)
    for path, reader in ((tmp_path / "resume.safetensors", None), (tmp_path / "resume", "float8")):
        float8.save(model, path, reader=reader)
        assert_same_state(float8.load(path), model.state_dict())
    float8.save(tuned.merge_and_unload(), tmp_path / "merged", format)
    assert "model.layers.0.self_attn.q_proj.weight" in float8.load(tmp_path / "merged")


def test_the_way_out_for_an_adapter_that_transformers_added(tmp_path):
    peft = pytest.importorskip("peft")
    float8.save(model := fp8_llama(), tmp_path / "base")
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    with pytest.raises(ValueError, match=r"load the model again without it: float8\.apply_lora_"):
        float8.save(model, tmp_path / "out")
    model.save_pretrained(tmp_path / "adapter")
    float8.apply_lora_(base := float8.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    float8.save(base, tmp_path / "out")
    layer, saved = model.model.layers[0].self_attn.q_proj, float8.load(tmp_path / "out")
    wanted = layer.base_layer.weight.dequantize() + layer.get_delta_weight("default")
    assert (saved["model.layers.0.self_attn.q_proj.weight"].dequantize() - wanted).norm() < 0.06 * wanted.norm()


def test_a_wrapper_that_shows_its_models_config(tmp_path):
    wrapper = torch.nn.Sequential(fp8_llama())
    wrapper.config = wrapper[0].config
    with pytest.raises(ValueError, match="the model inside this Sequential; save that"):
        float8.save(wrapper, tmp_path, CT)


def test_a_compiled_part(tmp_path):
    model = fp8_llama()
    model.model.layers[0] = torch.compile(model.model.layers[0])
    with pytest.raises(ValueError, match=r"module\.compile\(\)"):
        float8.save(model, tmp_path)


@pytest.mark.parametrize(
    ("file", "message"),
    [("adapter_config.json", "would apply the adapter"), ("old.safetensors", "servers would also load old")],
)
def test_a_neighbour_that_would_be_read_too(file, message, tmp_path):
    (tmp_path / file).write_text("{}")
    with pytest.raises(ValueError, match=message):
        float8.save(fp8_llama(), tmp_path, CT)
    assert list(contents(tmp_path)) == [file]


def test_a_variant_keeps_the_config_that_describes_it(tmp_path):
    float8.save(model := fp8_llama(), tmp_path)
    float8.save(model, tmp_path / "model.fp8.safetensors")
    assert_same_state(type(model).from_pretrained(tmp_path, variant="fp8").state_dict(), model.state_dict())
    with pytest.raises(ValueError, match=r"would no longer describe .*model\.fp8\.safetensors"):
        float8.save(tiny("llama"), tmp_path)


def test_one_server_may_take_what_the_other_refuses(tmp_path, capsys):
    tiny("llama", hidden_size=128, intermediate_size=128).save_pretrained(tmp_path / "dense")
    command = ["quantize", str(tmp_path / "dense"), str(tmp_path / "out"), "--format", CT]
    command += ["--granularity", "block", "--activations", "none"]
    assert main(command) == 1
    assert all(map(capsys.readouterr().err.__contains__, ("SGLang does not support", "reader='vllm' (--reader)")))
    assert main([*command, "--reader", "vllm"]) == 0


def test_a_reader_that_does_not_know_the_format(tmp_path):
    with pytest.raises(ValueError, match="native format's reader is one of 'float8', 'other', not 'vllm'"):
        float8.save(fp8_llama(), tmp_path, reader="vllm")


def test_a_group_names_the_fused_layer_that_sglang_looks_for(tmp_path):
    model = tiny("llama", num_hidden_layers=3)
    float8.quantize_(model, overrides={"model.layers.1": Recipe("tensor")})
    float8.save(model, tmp_path, CT)
    groups = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"].values()
    targets = {group["weights"]["strategy"]: group["targets"] for group in groups}
    assert targets["channel"] == ["Linear"]
    assert {"model.layers.1.self_attn.qkv_proj", "model.layers.1.mlp.gate_up_proj"} < set(targets["tensor"])


def test_a_rerankers_head_is_dense_for_vllm(tmp_path):
    config = transformers.BertConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=64)  # fmt: skip
    (model := transformers.BertForSequenceClassification(config)).save_pretrained(tmp_path / "dense")
    original = model.bert.pooler.dense.weight.data.clone()
    float8.quantize_(model, filter_fn=lambda module, _: isinstance(module, torch.nn.Linear))
    float8.save(model, tmp_path / "saved", CT)
    assert main(["quantize", str(tmp_path / "dense"), str(tmp_path / "command"), "--format", CT]) == 0
    for folder, values in (("saved", model.bert.pooler.dense.weight.dequantize()), ("command", original)):
        tensors, _ = raw(tmp_path / folder / "model.safetensors")
        assert_equal(tensors["bert.pooler.dense.weight"], values)
        assert all(".encoder." in key for key in tensors if key.endswith("_scale"))
