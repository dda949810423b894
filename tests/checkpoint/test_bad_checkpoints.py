"""Bad files get one error that names the file and the key."""

import json
import math
import os
import pickle
import re

import pytest
import safetensors.torch
import torch
from checkpoint_support import (
    assert_same_state,
    copy_of,
    edit_json,
    edit_tensors,
    fp8_data,
    raw,
    write,
    write_pickle,
)
from expecttest import assert_expected_inline
from support import weight

import float8
from float8.cli import main
from float8.metadata import MAX_METADATA_BYTES

LAYER = "model.layers.0.mlp.down_proj"
W, SCALE, INVERSE, INPUT = (f"{LAYER}.{leaf}" for leaf in ("weight", "weight_scale", "weight_scale_inv", "input_scale"))
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


@pytest.fixture
def refusal(tmp_path, capsys):
    """The message, once it is seen to be the same from Python and from the command line, which writes nothing."""

    def refuse(path):
        with pytest.raises((ValueError, FileNotFoundError)) as caught:
            float8.load(path)
        capsys.readouterr()
        assert main(["convert", str(path), str(tmp_path / "out")]) == 1
        assert capsys.readouterr() == ("", f"float8: error: {caught.value}\n")
        assert "\n" not in str(caught.value) and not (tmp_path / "out").exists()
        return str(caught.value).replace(f"{tmp_path}{os.sep}", "").replace(os.sep, "/")

    return refuse


def first_set_to(value):
    return lambda tensor: tensor.flatten().index_fill(0, torch.tensor([0]), value).view(tensor.shape)


@pytest.mark.parametrize(
    ("name", "changes", "key", "cause"),
    [
        ("ct_fp8_dynamic", {SCALE: None}, W, "scale is missing"),
        ("deepseek_block_ragged", {INVERSE: None}, W, "scale is missing"),
        ("fbgemm_fp8", {SCALE: None}, W, "scale is missing"),
        ("modelopt_fp8", {SCALE: None}, W, "scale is missing"),
        ("comfy_scaled_fp8", {"0.scale_weight": None}, "0.weight", "scale is missing"),
        ("comfy_metadata_header", {"0.weight_scale": None}, "0.weight", "scale is missing"),
        ("ao014_safetensors_colon", {"0.weight:scale": None}, "0.weight", "scale is missing"),
        ("layouts", {"fast.weight_scale": None}, "fast.weight", "scale is missing"),
        ("layouts", {"experts_static.weight_input_scale": None}, "experts_static.weight", "input scale is missing"),
        ("ct_fp8_static", {INPUT: None}, W, "input scale is missing"),
        ("ct_fp8_dynamic", {W: None}, SCALE, "unclaimed"),
        ("ct_fp8_dynamic", {W: lambda w: w.bfloat16()}, SCALE, "unclaimed"),
        ("ct_fp8_dynamic", {INPUT: torch.ones(1)}, W, "input scale is unclaimed"),
        ("ct_fp8_dynamic", {"lm_head.input_scale": torch.ones(1)}, "lm_head.input_scale", "unclaimed"),
        ("ct_fp8_dynamic", {INVERSE: torch.ones(1)}, W, "more than one scale"),
        ("plain_cast_e4m3", {"0.weight_scale": torch.ones(1)}, "2.weight", "scale is missing"),
        ("plain_cast_e4m3", {"0.weight_scales": torch.ones(1)}, "0.weight_scales", "unclaimed"),
        ("plain_cast_e4m3", {"0.weight.scale": torch.ones(1)}, "0.weight.scale", "unclaimed"),
        ("plain_cast_e4m3", {"0.weight_scale": fp8_data(1)}, "0.weight_scale", "unclaimed"),
        ("layouts", {"new": fp8_data(2, 2), "new_scale": torch.ones(1)}, "new_scale", "unclaimed"),
        ("ao015_safetensors_dyn_tensor", {"4._weight_scale": torch.ones(1)}, "4._weight_scale", "unclaimed"),
        ("ct_fp8_dynamic", {SCALE: lambda s: s.T}, W, r"scale has shape \[1, 48\].* needs \[48, 1\]"),
        ("deepseek_block_ragged", {INVERSE: torch.ones(1)}, W, r"scale has shape \[1\]"),
        ("comfy_mxfp8", {"0.weight_scale": lambda s: s[:96]}, "0.weight", "swizzled scale"),
        ("ct_fp8_static", {INPUT: torch.ones(2)}, W, "input scale has shape"),
        ("ct_fp8_dynamic", {SCALE: lambda s: s.int()}, W, "a scale cannot be int32"),
        ("ct_fp8_dynamic", {SCALE: first_set_to(-1)}, W, "scale holds -1.0"),
        ("ct_fp8_dynamic", {SCALE: first_set_to(math.inf)}, W, "scale holds inf"),
        ("layouts", {"fast.weight_scale": first_set_to(math.nan)}, "fast.weight", "scale holds nan"),
        ("ct_mxfp8", {SCALE: first_set_to(255)}, W, "scale holds nan"),
        ("ct_fp8_static", {INPUT: torch.zeros(1)}, W, "input scale holds 0.0"),
        ("ct_fp8_dynamic", {W: lambda w: w.view(torch.int8)}, W, "int8"),
        ("deepseek_block_ragged", {W: lambda w: w.view(torch.uint8)}, W, "fp4"),
        ("deepseek_block_ragged", {W: lambda w: w.view(torch.float4_e2m1fn_x2)}, W, "fp4"),
        ("modelopt_fp8", {f"{SCALE}_2": torch.ones(1)}, f"{SCALE}_2", "not plain fp8"),
        ("modelopt_fp8", {f"{LAYER}.pre_quant_scale": torch.ones(80)}, f"{LAYER}.pre_quant_scale", "not plain fp8"),
        ("ct_fp8_dynamic", {f"{W}_zero_point": torch.ones(1)}, f"{W}_zero_point", "not plain fp8"),
        ("comfy_quant_tensors", {"0.comfy_quant": torch.tensor([*b'"nvfp4"']).byte()}, "0.weight", "nvfp4"),
    ],
)
def test_bad_tensors(name, changes, key, cause, tmp_path, refusal):
    message = refusal(edit_tensors(copy_of(name, tmp_path), changes))
    assert re.match(rf"{name}/model\.safetensors: {re.escape(key)}: .*{cause}", message), message


def group(config):
    return config["config_groups"]["group_0"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda c: group(c)["weights"].update(block_structure=None), "block size cannot be known"),
        (lambda c: group(c)["weights"].update(block_structure=[128, 0]), "block_structure should be 2 integers"),
        (lambda c: group(c)["weights"].update(type="int"), "int8 weights"),
        (lambda c: group(c)["input_activations"].update(num_bits=4), "float4 activations"),
        (lambda c: c.update(quantization_status="calibration"), "quantization_status"),
        (lambda c: c.update(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (lambda c: c.update(transform_config={"config_groups": 1}), "transform_config"),
        (lambda c: c.update(quant_method="gptq"), "quant_method 'gptq'"),
        (lambda c: c["config_groups"].update(more=group(c) | {"targets": ["re:(.*)*x"]}), "repeats too much"),
    ],
)
def test_bad_configs(change, cause, tmp_path, refusal):
    folder = copy_of("ct_fp8_block_ragged", tmp_path)
    edit_json(folder / "config.json", lambda config: change(config["quantization_config"]))
    assert re.match(rf"ct_fp8_block_ragged/config\.json: .*{cause}", refusal(folder))


def test_a_block_size_is_never_guessed(tmp_path, refusal):
    ((folder := copy_of("deepseek_block_ragged", tmp_path)) / "config.json").unlink()
    assert_expected_inline(
        refusal(folder),
        """deepseek_block_ragged/model.safetensors: model.layers.0.mlp.down_proj.weight: its scale [1, 2] is neither one value nor one for each row of [32, 192], and a block size cannot be known, since no config.json beside it states one""",
    )


def test_truncated_files(tmp_path, refusal):
    messages = []
    for name, file, keeps in (
        ("ct_fp8_dynamic", "model.safetensors", (0, 100, -10)),
        ("ao018_dyn_row", "model.pt", (-50,)),
    ):
        file = copy_of(name, tmp_path) / file
        for data in [file.read_bytes()[:keep] for keep in keeps]:
            file.write_bytes(data)
            messages.append(refusal(file))
    assert_expected_inline(
        "\n".join(messages),
        """\
ct_fp8_dynamic/model.safetensors: the file is truncated
ct_fp8_dynamic/model.safetensors: the file is truncated inside its header
ct_fp8_dynamic/model.safetensors: model.layers.0.self_attn.v_proj.weight: the file is truncated here; it lacks 10 bytes
ao018_dyn_row/model.pt: the file is truncated or corrupt: its zip directory cannot be read""",
    )


@pytest.mark.parametrize("file", ["config.json", "model.safetensors.index.json", "model-00002-of-000002.safetensors"])
def test_a_git_lfs_pointer(file, tmp_path, refusal):
    ((folder := copy_of("deepseek_block_ue8m0_sharded", tmp_path)) / file).write_bytes(LFS)
    assert f"{file}: this is a Git LFS pointer" in refusal(folder)


def test_missing_shards_and_keys(tmp_path, refusal):
    folder = copy_of("sharded", tmp_path)
    index, (first, second, *_) = folder / "model.safetensors.index.json", sorted(folder.glob("*.safetensors"))
    edit_json(index, lambda index: index["weight_map"].update(absent=first.name))
    messages = [refusal(folder)]
    second.unlink()
    messages.append(refusal(folder))
    index.unlink()
    assert_expected_inline(
        "\n".join([*messages, refusal(first), refusal(tmp_path / "nothing")]),
        """\
sharded/model-00001-of-00009.safetensors: absent: the index lists it for this shard, but it is missing
sharded/model.safetensors.index.json: fp64.weight: its shard model-00002-of-00009.safetensors is missing
sharded/model-00001-of-00009.safetensors: this is one of 9 shards, and no *.index.json beside it lists it
nothing does not exist""",
    )


@pytest.mark.parametrize(
    "shard", ["../model.safetensors", "a/../../model.safetensors", "..\\model.safetensors", "C:x", None]
)
def test_an_index_that_points_outside_its_folder(shard, tmp_path, refusal):
    write(tmp_path, {"w": torch.ones(1)})
    (folder := tmp_path / "inner").mkdir()
    weight_map = {"w": shard or str(tmp_path / "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert re.match(r"inner/model.safetensors.index.json: w: its shard .* lies outside", refusal(folder))


def test_an_unknown_pickle_global_is_named_and_not_run(tmp_path, refusal):
    class MakesFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    torch.save({"fine": torch.ones(1), "odd": MakesFolder()}, tmp_path / "model.pt")
    assert_expected_inline(
        refusal(tmp_path),
        """model.pt: odd: unknown pickle global os.makedirs; only state dicts of dense and fp8 tensors are read""",
    )
    torch.save({"odd": MakesFolder()}, tmp_path / "model.pt", _use_new_zipfile_serialization=False)
    assert "model.pt: odd: unknown pickle global os.makedirs" in refusal(tmp_path)
    assert not (tmp_path / "ran").exists()


def edit_native(tmp_path, change):
    tensors, metadata = raw((folder := copy_of("row", tmp_path)) / "model.safetensors")
    change(header := json.loads(metadata["float8"]))
    return write(folder, tensors, metadata={"float8": json.dumps(header)})


def test_a_newer_version_is_refused(tmp_path, refusal, monkeypatch):
    assert_expected_inline(
        refusal(edit_native(tmp_path, lambda header: header.update(version=99, more=1))),
        """row/model.safetensors: it was written by a newer release of float8, in version 99 of the format. This release reads up to version 1: upgrade float8""",
    )
    monkeypatch.setattr("float8.tensor.base.PICKLE_VERSION", 99)
    torch.save({"w": weight(4, 4)}, tmp_path / "model.pt")
    assert "model.pt: w: it was written by a newer release" in refusal(tmp_path / "model.pt")


def test_retired_fields_are_dropped_and_unknown_ones_refused(tmp_path, refusal):
    folder = edit_native(
        tmp_path / "a", lambda h: h["weights"]["auto_e5m2.weight"].update(hp_value_lb=0, hp_value_ub=9)
    )
    assert float8.load(folder)["auto_e5m2.weight"].recipe == float8.Recipe(dtype=torch.float8_e5m2)
    folder = edit_native(tmp_path / "b", lambda header: header["weights"]["auto_e5m2.weight"].update(offset=1))
    assert "auto_e5m2.weight: its metadata has the unknown field 'offset'" in refusal(folder)


def test_shards_may_repeat_a_description_but_not_contradict_it(tmp_path, refusal):
    tensors, metadata = raw((folder := copy_of("row", tmp_path)) / "model.safetensors")
    wanted = float8.load(folder)
    (folder / "model.safetensors").unlink()
    weight_map = {key: "scales.safetensors" if "scale" in key else "data.safetensors" for key in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    shards = {file: {k: tensors[k] for k in tensors if weight_map[k] == file} for file in weight_map.values()}
    for file, shard in shards.items():
        safetensors.torch.save_file(shard, folder / file, metadata)
    assert_same_state(float8.load(folder), wanted)
    changed = {"float8": metadata["float8"].replace('"auto"', '"none"')}
    safetensors.torch.save_file(shards["scales.safetensors"], folder / "scales.safetensors", changed)
    assert refusal(folder) == "row/scales.safetensors: auto_e4m3fn.weight: data.safetensors describes it differently"


@pytest.mark.parametrize("depth", [66, 100_000])
def test_the_limit_on_nesting(depth, tmp_path, refusal):
    (write(tmp_path, {"w": torch.ones(1)}) / "config.json").write_text('{"a":' * depth + "1" + "}" * depth)
    assert "nested more than 64 levels" in refusal(tmp_path)
    dicts = b"\x80\x02" + b"}K\x00" * depth + b"K\x00" + b"s" * depth + b"."
    assert "nested more than 64 levels" in refusal(write_pickle(tmp_path / "deep.pt", dicts))


def test_a_pickle_that_repeats_itself_is_not_expanded(tmp_path, refusal):
    value = {"a": 1}
    for _ in range(50):
        value = {"a": value, "b": value}
    assert "repeats a dict" in refusal(write_pickle(tmp_path / "model.pt", pickle.dumps(value, 2)))


def test_the_limit_on_size(tmp_path, refusal):
    (tmp_path / "model.safetensors").write_bytes((2**60).to_bytes(8, "little") + b"{}")
    assert "the limit is 64 MiB" in refusal(tmp_path)
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(MAX_METADATA_BYTES + 1)
    assert re.match("config.json: .* the limit is 64 MiB", refusal(tmp_path))
