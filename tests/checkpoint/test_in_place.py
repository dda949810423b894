"""The command line replaces its source with lossy weights only when it is asked to."""

import pytest
import torch
from checkpoint_support import contents, write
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


@pytest.mark.parametrize("loss", [("--format", "comfy", "--requantize"), ("--activations", "none")])
def test_convert_works_in_place_unless_it_loses_something(loss, tmp_path, capsys):
    float8.save({"a.weight": weight(8, 8, activations="static")}, tmp_path)
    command, before = ["convert", str(tmp_path), str(tmp_path)], contents(tmp_path)
    assert main([*command, *loss]) == 1 and "--overwrite-source" in capsys.readouterr().err
    assert main(command) == 0
    assert contents(tmp_path) == before
