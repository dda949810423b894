"""A setting that a reader does not follow is refused by name, unless it is switched off or known to be harmless."""

import functools
import json

import pytest
import torch
from checkpoint_support import FOREIGN, assert_same_state, copy_of, edit_json, fp8_data, raw, write

import float8
from float8.cli import main


def section(value, path):
    return functools.reduce(lambda parent, key: parent[key], filter(None, path.split("/")), value)


def check(folder, set_value):
    wanted = float8.load(folder)
    for off in (None, False, {}):
        set_value(off)
        assert_same_state(float8.load(folder), wanted)
    for on in (True, 0, "x", {"_type": "a"}):
        set_value(on)
        with pytest.raises(ValueError, match=r"(\.json|\.safetensors): .*it sets shuffle to"):
            float8.load(folder)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        *((name, "") for name in ("deepseek_block_ragged", "fbgemm_fp8", "modelopt_fp8", "ct_fp8_dynamic")),
        *(("ct_fp8_dynamic", f"config_groups/group_0/{part}") for part in ("", "weights", "input_activations")),
        *(("ct_folded_rotations", f"transform_config/{part}") for part in ("", "config_groups/R1")),
        *(("autoround_wo_mixed", part) for part in ("", "extra_config/.*mlp.*")),
    ],
)
def test_in_a_config(name, path, tmp_path):
    file, path = copy_of(name, tmp_path) / "config.json", f"quantization_config/{path}"
    check(file.parent, lambda value: edit_json(file, lambda config: section(config, path).update(shuffle=value)))


@pytest.mark.parametrize("path", ["", "quantization"])
def test_in_modelopts_own_file(path, tmp_path):
    file = copy_of("modelopt_fp8", tmp_path) / "hf_quant_config.json"
    (file.parent / "config.json").unlink()
    check(file.parent, lambda value: edit_json(file, lambda config: section(config, path).update(shuffle=value)))


@pytest.mark.parametrize("method", [None, "float8"])
def test_in_the_config_of_a_file_that_explains_itself(method, tmp_path):
    if method:
        float8.save({"a.weight": float8.quantize(torch.randn(4, 4))}, tmp_path)
    else:
        write(tmp_path, {"a.weight": fp8_data(4, 4), "a.weight_scale": torch.ones(())})

    def set_value(value):
        config = {"quantization_config": {"quant_method": method, "shuffle": value}}
        (tmp_path / "config.json").write_text(json.dumps(config))

    check(tmp_path, set_value)


@pytest.mark.parametrize(
    ("name", "key", "path"),
    [
        *(("comfy_metadata_header", "_quantization_metadata", path) for path in ("", "layers/0")),
        ("ao015_safetensors_dyn_tensor", "0.weight", ""),
    ],
)
def test_in_a_formats_header(name, key, path, tmp_path):
    tensors, metadata = raw(FOREIGN / name / "model.safetensors")

    def set_value(value):
        section(header := json.loads(metadata[key]), path)["shuffle"] = value
        write(tmp_path, tensors, metadata=metadata | {key: json.dumps(header)})

    set_value(None)
    check(tmp_path, set_value)


@pytest.mark.parametrize("path", ["_data", "_data/act_quant_kwargs/_data"])
def test_in_a_torchao_tensor(path, tmp_path):
    tensors, metadata = raw(FOREIGN / "ao015_safetensors_dyn_tensor" / "model.safetensors")
    section(description := json.loads(metadata["0.weight"]), path)["shuffle"] = True
    with pytest.raises(ValueError, match=r"0\.weight: it sets shuffle to True"):
        float8.load(write(tmp_path, tensors, metadata=metadata | {"0.weight": json.dumps(description)}))


def test_an_unknown_format_of_compressed_tensors(tmp_path):
    file = copy_of("ct_fp8_dynamic", tmp_path) / "config.json"
    edit_json(file, lambda c: section(c, "quantization_config/config_groups/group_0").update(format="shuffled"))
    with pytest.raises(ValueError, match="the format 'shuffled'"):
        float8.load(file.parent)


@pytest.mark.parametrize("location", ["input", "output", "k_cache", "q_attn"])
def test_a_transform_that_runs_with_the_model(location, tmp_path):
    file = copy_of("ct_folded_rotations", tmp_path) / "config.json"
    path = "quantization_config/transform_config/config_groups/R2/apply"
    edit_json(file, lambda config: section(config, path)[1].update(location=location))
    with pytest.raises(ValueError, match=f"transform_config applies R2 at '{location}', while the model runs"):
        float8.load(file.parent)


def test_free_text_in_a_header(tmp_path):
    tensors = {"a.weight": fp8_data(4, 4), "a.weight_scale": torch.ones(())}
    notes = {"quantized_by": "me", "config": "{}", "ss_rotation": "3", "rotated": "False"}
    assert float8.load(write(tmp_path, tensors, metadata=notes)).keys() == {"a.weight"}
    for key, text in {"hadamard_size": "16", "quantization_config": '{"method": "other"}'}.items():
        assert float8.load(write(tmp_path, {"a": torch.ones(1)}, metadata={key: text})).keys() == {"a"}
        with pytest.raises(ValueError, match=f"unknown key '{key}'"):
            float8.load(write(tmp_path, tensors, metadata={key: text}))


def quark_folder(folder, **settings):
    spec = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "round_method": "half_even", "is_scale_quant": False}
    config = {"quant_method": "quark", "global_quant_config": {"weight": spec, "bias": None}, "export": {}}
    return write(folder, {"a.weight": fp8_data(4, 4), "a.weight_scale": torch.ones(())}, config | settings)


@pytest.mark.parametrize("path", ["", "export", "global_quant_config", "global_quant_config/weight"])
def test_in_quarks_config(path, tmp_path):
    file, path = quark_folder(tmp_path) / "config.json", f"quantization_config/{path}"
    check(tmp_path, lambda value: edit_json(file, lambda config: section(config, path).update(shuffle=value)))


def test_quarks_algorithms_are_read_only_if_the_weights_hold_them(tmp_path, capsys):
    rotation = {"name": "rotation", "r1": True, "r4": False, "online_config": None}
    for folded in ([rotation, {"name": "gptq", "damp_percent": 0.01}], {"name": "smooth", "alpha": 1}):
        assert float8.load(quark_folder(tmp_path, algo_config=folded)).keys() == {"a.weight"}
    for online, cause in [
        (rotation | {"r4": True}, "rotation in algo_config: it sets r4"),
        (rotation | {"online_r1_rotation": True}, "it sets online_r1_rotation"),
        ({"name": "quarot"}, "algo_config has 'quarot'"),
    ]:
        assert main(["convert", str(quark_folder(tmp_path, algo_config=[online])), str(tmp_path / "out")]) == 1
        assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_in_mistrals_params(tmp_path):
    write(tmp_path, {"a.weight": fp8_data(4, 4), "a.qscale_weight": torch.ones(())})
    (tmp_path / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    settings = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR", "qdynamic_act": True}

    def set_value(value):
        (tmp_path / "params.json").write_text(json.dumps({"quantization": settings | {"shuffle": value}}))

    set_value(None)
    assert float8.load(tmp_path)["a.weight"].recipe.activations == "auto"
    check(tmp_path, set_value)
