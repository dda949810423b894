"""What a save does to the other files in its folder, and what other programs then make of them."""

import os
import stat

import pytest
import safetensors.torch
import torch
from architectures import transformers
from checkpoint_support import assert_same_state, contents, edit_tensors, mlp, tiny
from support import assert_equal

import float8
from float8 import Recipe
from float8.checkpoint.io.file_names import COMMITTED
from float8.cli import main

OWN_FILES = ("train.py", "notes.md", "requirements.txt", "results.json", "README.md")


@pytest.fixture
def source(tmp_path):
    tiny("llama").save_pretrained(folder := tmp_path / "source")
    for name in (*OWN_FILES, "tokenizer.json"):
        (folder / name).write_text("theirs")
    return folder


def test_the_users_files_stay(source, tmp_path, capsys):
    (out := tmp_path / "out").mkdir()
    for name in (*OWN_FILES, "tokenizer.json"):
        (out / name).write_text("mine")
    assert main(["quantize", str(source), str(out)]) == 1
    assert "tokenizer.json, which may be another model's" in capsys.readouterr().err
    tiny("gpt2").save_pretrained(out)
    assert main(["quantize", str(source), str(out)]) == 0
    files = contents(out)
    assert {files[name] for name in OWN_FILES} == {b"mine"}
    assert files["tokenizer.json"] == b"theirs"  # it goes with the weights


def test_a_config_that_is_not_a_models_is_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"learning_rate": 1}')
    with pytest.raises(ValueError, match=r"config\.json is not a model's"):
        float8.save(tiny("llama"), tmp_path)
    float8.save(tiny("llama"), tmp_path / "model.safetensors")
    assert (tmp_path / "config.json").read_text() == '{"learning_rate": 1}'


@pytest.mark.parametrize("name", ["", "model.safetensors"])
@pytest.mark.parametrize("format", ["native", "comfy"])
def test_transformers_is_stopped_from_dropping_the_scales(format, name, source, monkeypatch):
    dense, ids = transformers.AutoModelForCausalLM.from_pretrained(source), torch.arange(8)[None]
    float8.quantize_(model := float8.from_pretrained(source), Recipe("tensor", "none"))
    float8.save(model, source / name, format, overwrite_source=True)
    with monkeypatch.context() as unregistered, pytest.raises(ValueError, match=r"float8\.from_pretrained"):
        unregistered.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "float8")
        transformers.AutoModelForCausalLM.from_pretrained(source)
    assert_equal(float8.from_pretrained(source)(ids).logits, model(ids).logits)
    float8.save(dense, source / name, format)
    assert "float8" not in (source / "config.json").read_text()


@pytest.mark.parametrize("format", ["native", "comfy", "compressed-tensors", "fp8"])
def test_diffusers_reads_a_format_rightly_or_refuses(format, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.PriorTransformer(num_attention_heads=2, attention_head_dim=16, num_layers=1, embedding_dim=32)
    float8.quantize_(model, Recipe("block" if format == "fp8" else "tensor"), lambda _, name: "to_q" in name)
    float8.save(model, tmp_path, format)
    if format in ("native", "comfy"):  # `quantize_` has registered the quantizer
        loaded = type(model).from_pretrained(tmp_path)
        assert all(map(torch.equal, loaded.parameters(), model.parameters()))
    else:
        with pytest.raises(ValueError, match="Unknown quantization type"):
            type(model).from_pretrained(tmp_path)


def test_transformers_does_not_load_a_damaged_scale(tmp_path):
    float8.quantize_(model := tiny("llama"))
    float8.save(model, tmp_path)
    edit_tensors(tmp_path, {"model.layers.0.mlp.up_proj.weight_scale": lambda scale: scale * torch.nan})
    with pytest.raises(ValueError, match=r"up_proj\.weight_scale: .*not finite"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_short_blocks_that_transformers_misreads_stop_it(tmp_path):
    float8.quantize_(model := tiny("llama", intermediate_size=192), Recipe("block"))
    with pytest.raises(ValueError, match=r"transformers misreads the short last blocks of .*down_proj"):
        float8.save(model, tmp_path, "fp8", reader="transformers")
    float8.save(model, tmp_path, "fp8", reader="float8")
    with pytest.raises(ValueError, match="short last blocks"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_state(float8.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_a_file_that_the_config_cannot_describe(tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path, max_shard_size=10_000)
    before = contents(tmp_path)
    float8.quantize_(model)
    with pytest.raises(ValueError, match=r"cannot describe both model\.safetensors and model\.safetensors\.index"):
        float8.save(model, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"does not describe model\.fp8\.safetensors"):
        float8.save(model, tmp_path / "model.fp8.safetensors")
    assert before == contents(tmp_path)
    float8.save(model, tmp_path / "model.fp8.safetensors", reader="float8")
    assert before.items() < contents(tmp_path).items()


def test_a_file_that_the_configs_library_does_not_read_leaves_it_alone(tmp_path):
    (tmp_path / "config.json").write_text('{"_diffusers_version": "0.43.0"}')
    float8.save(model := mlp(), tmp_path)
    before = contents(tmp_path)
    float8.quantize_(model)
    float8.save(model, tmp_path / "model.safetensors")
    assert before.items() < contents(tmp_path).items()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_killed_save_hides_no_newer_weights(name, tmp_path):
    float8.save(killed := mlp(), tmp_path / COMMITTED)
    assert_same_state(float8.load(tmp_path), killed.state_dict())
    (torch.save if name.endswith(".bin") else safetensors.torch.save_file)(newer := mlp().state_dict(), tmp_path / name)
    float8.save(mlp(), tmp_path / "unrelated.safetensors")
    for path in (tmp_path, tmp_path / name):
        assert_same_state(float8.load(path), newer)
    float8.save(latest := mlp(), tmp_path)
    assert_same_state(float8.load(tmp_path), latest.state_dict())
    assert not (tmp_path / COMMITTED).exists()


@pytest.mark.skipif(os.name != "posix", reason="reads modes")
def test_files_are_staged_with_the_usual_rights(tmp_path, monkeypatch):
    """On Windows a file keeps those of the folder that it was made in."""
    modes, replace = set(), os.replace
    monkeypatch.setattr(os, "replace", lambda a, b: (modes.add(stat.S_IMODE(a.parent.stat().st_mode)), replace(a, b)))
    float8.save(mlp(), tmp_path / "out")
    float8.save(mlp(), tmp_path / "out.safetensors")
    assert modes == {stat.S_IMODE((tmp_path / "out").stat().st_mode)}
