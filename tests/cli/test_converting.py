"""`convert` and `quantize` keep what they do not change."""

import json

import pytest
import torch
from checkpoint_support import FOREIGN, assert_same_state, copy_of, edit_json, edit_tensors, raw, write
from support import assert_equal, weight

import float8
from float8.cli import main


def convert(source, out, format):
    assert main(["convert", str(source), str(out), "--format", format, "--reader", "float8"]) == 0
    return out


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("route", [["compressed-tensors"], ["native", "compressed-tensors"]])
def test_the_caches_scheme_and_scales(route, tmp_path):
    scheme = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}
    scales = {f"model.layers.0.self_attn.{each}_scale": torch.rand(1) for each in "kv"}
    folder = edit_tensors(copy_of("ct_fp8_dynamic", tmp_path), scales)
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(kv_cache_scheme=scheme))
    for format in route:
        folder = convert(folder, tmp_path / format, format)
    assert quantization_config(folder)["kv_cache_scheme"] == scheme
    assert_same_state({key: raw(folder / "model.safetensors")[0][key] for key in scales}, scales)


@pytest.mark.parametrize("format", ["native", "comfy", "compressed-tensors"])
def test_the_headers_metadata(format, tmp_path):
    metadata = {"config": '{"transformer": {}}', "modelspec.license": "x"}
    write(tmp_path, {"a.weight": torch.randn(8, 8)}, metadata=metadata | {"modelspec.hash_sha256": "0x0"})
    assert main(["quantize", str(tmp_path), str(tmp_path / "fp8"), "--granularity", "tensor"]) == 0
    header = raw(convert(tmp_path / "fp8", tmp_path / "out", format) / "model.safetensors")[1]
    assert (header.pop("float8", None) is not None) == (format == "native")
    assert header == metadata | {"format": "pt"}


@pytest.mark.parametrize("name", ["ao015_safetensors_dyn_tensor", "comfy_metadata_header"])
def test_another_formats_own_metadata_is_not_carried(name, tmp_path):
    assert raw(convert(FOREIGN / name, tmp_path, "native") / "model.safetensors")[1].keys() == {"format", "float8"}


@pytest.mark.parametrize(("name", "format"), [("ct_mxfp8", "compressed-tensors"), ("comfy_mxfp8", "comfy")])
def test_mxfp8_comes_out_as_its_own_tool_wrote_it(name, format, tmp_path):
    folder = convert(convert(FOREIGN / name, tmp_path / "native", "native"), tmp_path / "out", format)
    (tensors, _), (wanted, _) = (raw(each / "model.safetensors") for each in (folder, FOREIGN / name))
    for key in (key for key in wanted if "weight" in key):
        assert_equal(tensors[key].view(torch.uint8), wanted[key].view(torch.uint8))
    if format != "comfy":
        ours, theirs = (quantization_config(each)["config_groups"]["group_0"] for each in (folder, FOREIGN / name))
        del theirs["weights"]["observer"]
        assert ours == theirs


def test_only_powers_of_two_are_mxfp8(tmp_path):
    assert quantization_config(convert(FOREIGN / "ct_mxfp8", tmp_path, "fp8"))["quant_method"] == "mxfp8"
    assert {t.dtype for key, t in raw(tmp_path / "model.safetensors")[0].items() if "scale" in key} == {torch.uint8}
    float8.save(state := {"a.weight": weight(32, 64, granularity=(1, 32))}, tmp_path, "fp8", reader="float8")
    assert quantization_config(tmp_path)["quant_method"] == "fp8"
    assert_same_state(float8.load(tmp_path), state)
