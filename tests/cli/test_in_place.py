"""The command line and `save` replace their source with lossy weights only when they are asked to."""

import pytest
import torch
from checkpoint_support import assert_same_state, contents, mlp, tiny, write
from denoisers import flux_pipeline
from support import weight

import float8
from float8.cli import main


@pytest.mark.parametrize(
    ("source", "out"),
    [("x", "x"), ("x", "link"), ("x", "x/model.safetensors"), ("x/model.safetensors", "x/../x")],
)
def test_quantize_keeps_the_dense_copy(source, out, tmp_path, capsys):
    before = contents(folder := write(tmp_path / "x", {"a.weight": torch.randn(8, 8)}))
    (tmp_path / "link").symlink_to(folder)
    command = ["quantize", str(tmp_path / source), str(tmp_path / out)]
    assert main(command) == 1 and "--overwrite-source" in capsys.readouterr().err
    assert contents(folder) == before
    assert main([*command, "--overwrite-source"]) == 0
    assert isinstance(float8.load(folder)["a.weight"], float8.Float8Tensor)


@pytest.mark.parametrize(
    "loss", [("--format", "comfy", "--requantize"), ("--activations", "none"), ("--format", "dense")]
)
def test_convert_works_in_place_unless_it_loses_something(loss, tmp_path, capsys):
    float8.save({"a.weight": weight(8, 8, activations="static")}, tmp_path)
    command, before = ["convert", str(tmp_path), str(tmp_path)], contents(tmp_path)
    assert main([*command, *loss]) == 1 and "--overwrite-source" in capsys.readouterr().err
    assert main(command) == 0
    assert contents(tmp_path) == before


@pytest.mark.parametrize("out", ["x", "link", "x/model.safetensors"])
def test_save_keeps_the_dense_copy_that_the_model_came_from(out, tmp_path):
    tiny("llama").save_pretrained(folder := tmp_path / "x")
    (tmp_path / "link").symlink_to(folder)
    before, model = contents(folder), type(tiny("llama")).from_pretrained(folder)
    float8.quantize_(model)
    with pytest.raises(ValueError, match="overwrite_source=True"):
        float8.save(model, tmp_path / out)
    assert contents(folder) == before
    float8.save(model, tmp_path / out, overwrite_source=True)
    float8.save(float8.from_pretrained(folder), tmp_path / out)  # Nothing dense is lost any more.
    assert_same_state(float8.load(folder), model.state_dict())


@pytest.mark.parametrize("name", ["x", "x.safetensors"])
def test_save_keeps_the_dense_copy_that_filled_the_model(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    float8.save(model := mlp(), name)
    float8.load_(model, name)
    float8.quantize_(model)
    monkeypatch.chdir(tmp_path.parent)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="overwrite_source=True"):
        float8.save(model, tmp_path / name)
    assert contents(tmp_path) == before
    float8.save(model, tmp_path / name, overwrite_source=True)
    float8.save(model, tmp_path / name)  # Nothing dense is lost any more.


@pytest.mark.parametrize("build", [lambda: flux_pipeline().transformer, lambda: tiny("llama")])
def test_save_keeps_a_single_dense_file(build, tmp_path):
    float8.save(dense := build(), file := tmp_path / "dense.safetensors")
    float8.quantize_(model := float8.from_pretrained(file, model_class=type(dense), config=dense.config))
    with pytest.raises(ValueError, match="overwrite_source=True"):
        float8.save(model, file)


def test_save_keeps_a_dense_pipeline(tmp_path):
    (pipeline := flux_pipeline()).save_pretrained(tmp_path)
    folder, cls = tmp_path / "transformer", type(pipeline.transformer)
    before = contents(folder)
    for model, out in [
        (float8.from_pretrained(tmp_path, tokenizer=None, tokenizer_2=None), tmp_path),
        (float8.from_pretrained(folder), folder),
        (cls.from_pretrained(tmp_path, subfolder="transformer"), folder),
    ]:
        float8.quantize_(model)
        with pytest.raises(ValueError, match="overwrite_source=True"):
            float8.save(model, out)
    assert contents(folder) == before
