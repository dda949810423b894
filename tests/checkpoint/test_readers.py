"""Files of the families in checkpoints/foreign that differ from its samples."""

import codecs
import json
import shutil
import sys
import types

import pytest
import torch
from checkpoint_support import (
    FOREIGN,
    assert_same_state,
    copy_of,
    edit_json,
    edit_tensors,
    expected,
    fp8_data,
    mlp,
    on_meta,
    tiny,
    write,
)
from stored_cases import Conv1D
from support import E4M3, E5M2, FNUZ, assert_equal
from torch import nn

import float8
from float8 import Float8Tensor, Recipe
from float8.cli import main

BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def values(weight):
    assert isinstance(weight, Float8Tensor)
    return weight.dequantize(torch.float32)


def spread(scale, block, shape):
    return scale.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def conf(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


@pytest.mark.parametrize("key", ["weight_scale_inv", "scale", "qscale_weight"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu, torch.uint8])
def test_every_name_and_dtype_of_a_block_scale(key, dtype, tmp_path):
    data, exponents = fp8_data(576, 130), torch.randint(-12, 0, (5, 2))
    scale = (exponents + 127).to(dtype) if dtype == torch.uint8 else (2.0**exponents).to(dtype)
    state = float8.load(write(tmp_path, {"a.weight": data, f"a.{key}": scale}, BLOCKS))
    assert list(state) == ["a.weight"]
    assert_equal(values(state["a.weight"]), data.float() * spread(2.0**exponents, (128, 128), data.shape))


@pytest.mark.parametrize("dtype", [E4M3, E5M2, FNUZ])
def test_a_flat_scale_goes_by_rows_in_a_square_weight(dtype, tmp_path):
    data, scale = fp8_data(8, 8, dtype=dtype), torch.rand(8)
    scale[3] = 0
    state = float8.load(write(tmp_path, {"weight": data, "weight_scale": scale}))
    assert_equal(values(state["weight"]), data.float() * scale[:, None])


def test_stacked_experts_with_static_scales(tmp_path):
    data, scale, inputs = fp8_data(3, 192, 40), torch.rand(3, 2, 1), torch.rand(3)
    tensors = {"experts.up": data, "experts.up_scale_inv": scale, "experts.up_activation_scale": inputs}
    (weight,) = float8.load(write(tmp_path, tensors, BLOCKS | {"activation_scheme": "static"})).values()
    assert_equal(values(weight), data.float() * spread(scale, (128, 128), data.shape))
    assert_equal(weight.input_scale, inputs)


def test_llama_4_experts_are_transposed(tmp_path):
    data, scale = fp8_data(2, 8, 8), torch.rand(2, 1, 8)
    tensors = {"e.gate_up_proj": data, "e.gate_up_proj_scale": scale}
    tensors |= {"e.down_proj": data.clone(), "e.down_proj_scale": scale.mT.clone()}
    state = float8.load(write(tmp_path, tensors, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 50}))
    for name in ("e.gate_up_proj", "e.down_proj"):
        assert_equal(values(state[name]), data.float() * scale)
        assert state[name].recipe == Recipe(activation_cap=50)


def test_mxfp8_as_a_quant_method(tmp_path):
    data, scale = fp8_data(4, 64), torch.randint(120, 130, (4, 2), dtype=torch.uint8)
    state = float8.load(write(tmp_path, {"a.weight": data, "a.weight_scale_inv": scale}, {"quant_method": "mxfp8"}))
    assert_equal(values(state["a.weight"]), data.float() * spread(2 ** (scale - 127.0), (1, 32), data.shape))


def test_groups_go_by_name_then_pattern_then_class(tmp_path):
    def group(target, rows):
        weights = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [rows, 8]}
        return {"targets": [target], "weights": weights}

    groups = {"a": group("Linear", 5), "b": group("re:.*mlp", 6), "c": group("1.mlp", 7)}
    layers = ("0.attention", "0.mlp", "1.mlp")
    tensors = {f"{layer}.weight": fp8_data(8, 8) for layer in layers}
    tensors |= {f"{layer}.weight_scale": torch.rand(2, 1) for layer in layers}
    state = float8.load(write(tmp_path, tensors, {"quant_method": "compressed-tensors", "config_groups": groups}))
    assert [state[f"{layer}.weight"].recipe.granularity for layer in layers] == [(5, 8), (6, 8), (7, 8)]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("ct_fp8_block_ragged", lambda c: c.update(compression_config=c.pop("quantization_config"))),
        ("ct_fp8_block_ragged", lambda c: c["quantization_config"].update(quantization_status="frozen")),
        (
            "deepseek_block_ragged",
            lambda c: c.update(text_config={"quantization_config": c.pop("quantization_config")}),
        ),
        (
            "deepseek_block_ragged",
            lambda c: c.update(thinker_config={"text_config": {"quantization_config": c.pop("quantization_config")}}),
        ),
        ("modelopt_fp8_block", lambda c: c.pop("quantization_config")),
        ("autoround_block", lambda c: c["quantization_config"].update(quant_method="fp8", packing_format=None)),
        ("ct_mxfp8", lambda c: c["quantization_config"].update(provider="auto-round")),
    ],
)
def test_other_places_for_the_config(name, change, tmp_path):
    edit_json((folder := copy_of(name, tmp_path)) / "config.json", change)
    assert_same_state(float8.load(folder), float8.load(FOREIGN / name))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_hand_edited_json_in_an_awkward_folder(encoding, tmp_path):
    folder = copy_of("deepseek_block_ue8m0_sharded", tmp_path / "mes modèles [v2] ü")
    for file in folder.glob("*.json"):
        file.write_bytes(codecs.encode(file.read_text().replace("\n", "\r\n"), encoding))
    float8.save(float8.load(folder), folder.parent / "poids é.safetensors")
    assert_same_state(float8.load(folder.parent / "poids é.safetensors"), float8.load(FOREIGN / folder.name))


@pytest.mark.parametrize("name", ["deepseek_block_ue8m0_sharded", "hf_ao013_bin_sharded"])
def test_the_index_or_any_shard_opens_the_whole(name):
    paths = [*(FOREIGN / name).glob("*-of-*"), *(FOREIGN / name).glob("*.index.json")]
    assert len(paths) == 3
    for path in paths:
        assert_same_state(float8.load(path), float8.load(FOREIGN / name))


def test_a_format_is_told_from_the_contents(tmp_path):
    for name, file, other in (
        ("ao018_dyn_row", "model.pt", "a.safetensors"),
        ("comfy_mxfp8", "model.safetensors", "a.pt"),
    ):
        assert_same_state(
            float8.load(shutil.copy(FOREIGN / name / file, tmp_path / other)), float8.load(FOREIGN / name)
        )


def test_the_caller_chooses_the_activations():
    for name, mode in (("ct_fp8_dynamic", "dynamic"), ("ct_fp8_static", "none"), ("ct_fp8_static", "static")):
        state = float8.load(FOREIGN / name, activations=mode)
        for key, wanted in expected(name).items():
            assert (state[key].recipe.activations, state[key].input_scale is not None) == (mode, mode == "static")
            assert_equal(values(state[key]), wanted)
    with pytest.raises(ValueError, match=r"down_proj\.weight: activations='static' needs an input scale"):
        float8.load(FOREIGN / "ct_fp8_dynamic", activations="static")


def test_cache_scales_are_returned_but_need_no_place_in_a_model():
    assert "model.layers.0.self_attn.k_scale" in float8.load(FOREIGN / "autofp8_static")
    float8.load_(model := on_meta(FOREIGN / "autofp8_static"), FOREIGN / "autofp8_static")
    assert not any(parameter.is_meta for parameter in model.parameters())


def test_a_comfy_header_without_the_prefix_beside_other_models(tmp_path):
    data, scale, cast = fp8_data(6, 4), torch.rand(6, 1), fp8_data(4, 4)
    tensors = {"net.a.weight": data.view(torch.uint8), "net.a.weight_scale": scale, "text.b.weight": cast}
    tensors |= {
        "vae.a.weight": torch.ones(2, 2),
        "vae.conv.weight": fp8_data(2, 2, 3, 3),
        "vae.norm.scale": torch.ones(2),
    }
    header = json.dumps({"format_version": "1.0", "layers": {"a": "float8_e4m3fn"}})
    state = float8.load(write(tmp_path, tensors, metadata={"_quantization_metadata": header}))
    assert_equal(values(state["net.a.weight"]), data.float() * scale)
    assert_equal(values(state["text.b.weight"]), cast.float())
    assert_equal(values(state["vae.conv.weight"]), tensors["vae.conv.weight"].float())
    for key in ("vae.a.weight", "vae.norm.scale"):
        assert_equal(state[key], tensors[key].float())


@pytest.mark.parametrize("layer", [nn.Conv1d, nn.Conv2d])
def test_plainly_cast_convolutions_stay_fp8(layer, tmp_path):
    tensors = {name: tensor.to(E4M3) for name, tensor in layer(4, 4, 3).state_dict().items()}
    float8.load_(model := layer(4, 4, 3), write(tmp_path, tensors))
    assert_equal(values(model.weight), tensors["weight"].float())
    assert model.weight.scale.numel() == 1


def test_legacy_comfy_scales_on_dense_layers_and_convolutions(tmp_path):
    data = fp8_data(2, 3, 1, 2)
    tensors = {"scaled_fp8": torch.zeros(0), "conv.weight": data, "conv.scale_weight": torch.tensor(0.5)}
    tensors |= {"dense.weight": torch.ones(2, 2), "dense.scale_weight": torch.tensor(1.0)}
    state = float8.load(write(tmp_path, tensors))
    assert state.keys() == {"conv.weight", "dense.weight"}
    assert_equal(values(state["conv.weight"]), data.float() / 2)


def test_an_input_scale_that_comfy_would_not_use_is_dropped(tmp_path):
    tensors = {"weight": fp8_data(2, 2), "weight_scale": torch.ones(()), "input_scale": torch.ones(())}
    write(tmp_path, tensors | {"comfy_quant": conf(format="float8_e4m3fn", full_precision_matrix_mult=True)})
    assert float8.load(tmp_path)["weight"].recipe.activations == "none"


def test_swizzled_scales_of_several_tiles_and_padded_data(tmp_path):
    data, grid, flat = fp8_data(160, 192), torch.randint(120, 130, (160, 6)), torch.zeros(256 * 8, dtype=torch.uint8)
    r, c = torch.arange(160)[:, None], torch.arange(6)
    flat[((r // 128) * 2 + c // 4) * 512 + (r % 32) * 16 + (r % 128 // 32) * 4 + c % 4] = grid.byte()
    write(tmp_path, {"weight": data, "weight_scale": flat.view(256, 8), "comfy_quant": conf(format="mxfp8")})
    float8.load_(layer := nn.Linear(170, 150, bias=False), tmp_path)
    assert_equal(values(layer.weight), (data.float() * spread(2 ** (grid - 127.0), (1, 32), data.shape))[:150, :170])


def test_a_foreign_conv1d_keeps_its_static_activations(tmp_path):
    data, x = fp8_data(8, 6), torch.randn(3, 8)
    tensors = {"weight": data, "weight_scale": torch.tensor(0.5), "input_scale": torch.tensor(0.001)}
    float8.load_(layer := Conv1D(8, 6), write(tmp_path, tensors | {"bias": torch.zeros(6)}))
    rounded = (x / 0.001).clamp(-448, 448).to(E4M3).float() * 0.001
    torch.testing.assert_close(layer(x), rounded @ data.float() / 2)


@pytest.fixture
def torchao_class(monkeypatch):
    """Makes an importable tensor subclass that pickles as torchao's do, and fails if loading ever calls it."""

    def make(path, like, **attributes):
        module, _, name = f"torchao.{path}".rpartition(".")
        for depth in range(module.count(".") + 1):
            parent = module.rsplit(".", depth)[0]
            monkeypatch.setitem(sys.modules, parent, sys.modules.get(parent) or types.ModuleType(parent))
        methods = dict.fromkeys(("__torch_dispatch__", "__setstate__"), classmethod(lambda *_: pytest.fail("called")))
        cls = type(name, (torch.Tensor,), methods | {"__module__": module})
        monkeypatch.setattr(sys.modules[module], name, cls, raising=False)
        tensor = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=torch.float16)
        vars(tensor).update(attributes)
        return tensor

    return make


def test_torchao_classes_that_have_no_sample(torchao_class, tmp_path):
    data, scale, stack, columns = fp8_data(4, 4), torch.rand(4), fp8_data(2, 4, 4), torch.rand(2, 1, 4)
    inner = torchao_class("dtypes.affine_quantized_tensor.Float8AQTLayout", data, float8_data=data, scale=scale)
    bound = torch.tensor([1200.0])
    state = {
        "old": torchao_class("dtypes.affine_quantized_tensor.AffineQuantizedTensor", data, layout_tensor=inner, block_size=(1, 4)),
        "fbgemm": torchao_class("dtypes.fbgemm_fp8_tensor.FbgemmFp8Tensor", data, float8_data=data, scale=scale, activation_scale_ub=bound),
        "experts": torchao_class("quantization.Float8Tensor", stack, qdata=stack, scale=columns, block_size=[1, 4, 1], hp_value_ub=3.0),
    }  # fmt: skip
    torch.save(state, tmp_path / "model.pt")
    with torch.serialization.safe_globals([type(tensor) for tensor in state.values()]):  # as importing torchao does
        loaded = float8.load(tmp_path)
    assert_equal(values(loaded["old"]), data.float() * scale[:, None])
    assert_equal(values(loaded["fbgemm"]), data.float() * scale[:, None])
    assert_equal(values(loaded["experts"]), stack.float() * columns)
    assert [(w.dtype, w.recipe.activation_cap) for w in loaded.values()] == [
        (torch.float16, c) for c in (None, 1200, None)
    ]

    state["experts"].act_pre_scale = torch.ones(4)
    torch.save(state, tmp_path / "model.pt")
    with pytest.raises(ValueError, match="experts: its tensor 'act_pre_scale' is unclaimed"):
        float8.load(tmp_path)


def test_a_training_checkpoint_with_a_nested_state_dict(tmp_path):
    float8.quantize_(model := mlp())
    torch.save({"epoch": 3, "dtype": torch.bfloat16, "state_dict": model.state_dict()}, tmp_path / "last.ckpt")
    float8.load_(other := mlp(device="meta"), tmp_path / "last.ckpt")
    assert_same_state(other.state_dict(), model.state_dict())


def test_a_pickle_that_holds_one_dict_twice(tmp_path):
    state = {"w": torch.arange(3.0)}
    torch.save({"model": state, "best": state}, tmp_path / "last.ckpt")
    assert_same_state(float8.load(tmp_path), {"model.w": state["w"], "best.w": state["w"]})


def test_loading_ignores_the_default_device_and_can_skip_the_data():
    for name in ("ao011_v1_static_tensor", "comfy_mxfp8", "plain_cast_e4m3"):
        with torch.device("meta"):
            state = float8.load(FOREIGN / name)
        assert_same_state(state, float8.load(FOREIGN / name))
        assert {k: (v.shape, v.is_meta) for k, v in float8.load(FOREIGN / name, "meta").items()} == {
            key: (value.shape, True) for key, value in state.items()
        }


def test_scales_in_a_file_beside_the_weights(tmp_path):
    data, bias = fp8_data(4, 4), torch.ones(4).bfloat16()
    torch.save({"module": {"a.weight": data, "a.bias": bias}}, tmp_path / "states_fp8.pt")
    torch.save({"a": torch.tensor(0.25).bfloat16()}, tmp_path / "states_fp8_map.pt")
    float8.load_(model := nn.ModuleDict({"a": nn.Linear(4, 4)}), tmp_path)
    assert_equal(values(model["a"].weight), data.float() / 4)
    torch.save({"b": torch.tensor(0.25)}, tmp_path / "states_fp8_map.pt")
    with pytest.raises(ValueError, match=r"states_fp8_map\.pt: module\.b\.weight_scale: this scale is unclaimed"):
        float8.load(tmp_path)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, FNUZ])
@pytest.mark.parametrize("share", [0.25, -0.25, 0.5, -1])
def test_data_that_fills_the_range_is_no_plain_cast(dtype, share, tmp_path):
    data = torch.tensor([[-1, 1, share * torch.finfo(dtype).max]]).to(dtype)
    write(tmp_path, {"weight": data})
    layer = nn.Linear(3, 1, bias=False)
    if is_large := abs(share) >= 0.5:
        before = layer.weight.detach().clone()
        with pytest.raises(ValueError, match=r"model\.safetensors: weight: .*scale is likely lost.*plain_cast=True"):
            float8.load_(layer, tmp_path)
        assert_equal(layer.weight.detach(), before)
    float8.load_(layer, tmp_path, plain_cast=is_large)
    assert_equal(values(layer.weight), data.float())
    assert_equal(values(float8.load(tmp_path, plain_cast=is_large)["weight"]), data.float())


def test_commands_and_from_pretrained_take_a_plain_cast_of_large_weights(tmp_path, capsys):
    tiny("llama").save_pretrained(source := tmp_path / "cast")
    name, data = "model.layers.0.mlp.up_proj.weight", torch.full((48, 32), 256.0).to(E4M3)
    edit_tensors(source, {name: data})
    with pytest.raises(ValueError, match=r"model\.safetensors: .*up_proj.*scale is likely lost"):
        float8.from_pretrained(source)
    assert_equal(values(float8.from_pretrained(source, plain_cast=True).get_parameter(name)), data.float())
    assert main(command := ["convert", str(source), str(tmp_path / "out")]) == 1
    assert "--plain-cast" in capsys.readouterr().err
    assert main([*command, "--plain-cast"]) == 0
    assert_equal(values(float8.load(tmp_path / "out")[name]), data.float())


def test_large_embeddings_beside_small_weights_are_a_plain_cast(tmp_path):
    table = torch.full((4, 4), 416.0).to(E4M3)
    state = float8.load(write(tmp_path, {"shared.weight": table, "q.weight": torch.ones(4, 4).to(E4M3)}))
    assert_equal(values(state["shared.weight"]), table.float())
    for others in ({}, {"q.weight": table.clone()}):
        with pytest.raises(ValueError, match="scale is likely lost"):
            float8.load(write(tmp_path, {"shared.weight": table} | others))


def quark(qscheme, inputs=None, **weight):
    inputs = None if inputs is None else {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": inputs == "auto"}
    return {"weight": {"dtype": "fp8_e4m3", "qscheme": qscheme} | weight, "input_tensors": inputs}


def test_quark(tmp_path):
    data, scales = (
        fp8_data(8, 8),
        {"a": torch.rand(()), "b.0": torch.rand(8), "c": torch.rand(2, 2), "d": torch.rand(8, 2)},
    )
    tensors = {f"{layer}.weight": data.clone() for layer in scales} | {
        f"{k}.weight_scale": v for k, v in scales.items()
    }
    layers = {"b.*": quark("per_channel", "auto", ch_axis=0), "c": quark("per_block", "auto", block_size=[5, 6])}
    layers["d"] = quark("per_group", ch_axis=-1, group_size=4)
    config = {
        "quant_method": "quark",
        "global_quant_config": quark("per_tensor", "static"),
        "layer_quant_config": layers,
    }
    state = float8.load(write(tmp_path, tensors | {"a.input_scale": torch.tensor(0.5)}, config))
    for (layer, scale), block in zip(scales.items(), [(8, 8), (1, 8), (5, 6), (1, 4)], strict=True):
        grid = scale.reshape(-1, 1) if scale.ndim < 2 else scale
        assert_equal(values(state[f"{layer}.weight"]), data.float() * spread(grid, block, data.shape))
    assert [w.recipe.activations for w in state.values()] == ["static", "auto", "auto", "none"]
    for scheme, cause in ((quark("per_channel", ch_axis=1), "along axis 1"), (quark("per_tensor", dtype="fp4"), "fp4")):
        with pytest.raises(ValueError, match=rf"config\.json: a\.weight: .*{cause}"):
            float8.load(write(tmp_path, tensors, config | {"global_quant_config": scheme}))


def test_quarks_names_in_memory_are_judged_as_its_flat_ones(tmp_path):
    layer, one = "model.layers.0.self_attn.k_proj", torch.ones(())
    folder = edit_tensors(copy_of("quark_quantizer_static", tmp_path), {f"{layer}.output_quantizer.scale": one})
    assert float8.from_pretrained(folder).get_submodule(layer).weight.input_scale.item() == pytest.approx(0.01)
    for leaf, cause in {"weight_quantizer.zero_point": "not plain fp8", "weight_scale": "also stored as"}.items():
        with pytest.raises(ValueError, match=cause):
            float8.load(edit_tensors(folder, {f"{layer}.{leaf}": one}))
        edit_tensors(folder, {f"{layer}.{leaf}": None})


def test_auto_round_goes_by_name_then_pattern(tmp_path):
    data, scale = fp8_data(4, 8), torch.rand(4, 2)
    tensors = {f"{layer}.weight": data.clone() for layer in ("a", "b.0", "b.1")}
    tensors |= {f"{layer}.weight_scale": scale.flatten().clone() for layer in ("a", "b.0", "b.1")}
    layers = {r".*b\..*": {"group_size": 6}, "b.1": {"group_size": 7}, "c": {"bits": 16, "data_type": "float"}}
    config = {"quant_method": "auto-round", "bits": 8, "data_type": "fp", "group_size": 5, "extra_config": layers}
    for weight, size in zip(float8.load(write(tmp_path, tensors, config)).values(), (5, 6, 7), strict=True):
        assert_equal(values(weight), data.float() * spread(scale, (1, size), data.shape))
    for change in ({"sym": False}, {"act_bits": 4, "act_data_type": "mx_fp"}, {"act_bits": 8, "act_data_type": "int"}):
        with pytest.raises(ValueError, match="not symmetric fp8"):
            float8.load(write(tmp_path, tensors, config | change))


def test_modelopt_lists_experts_under_their_module(tmp_path):
    data, scale = fp8_data(130, 8), torch.rand(2, 1)
    tensors = {"mlp.experts.0.up.weight": data, "mlp.experts.0.up.weight_scale_inv": scale}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "group_size": 16}
    config["quantized_layers"] = {"mlp.experts": {"quant_algo": "FP8_BLOCK_SCALES"}, "mlp": {"quant_algo": "FP8"}}
    (weight,) = float8.load(write(tmp_path, tensors, config)).values()
    assert_equal(values(weight), data.float() * spread(scale, (128, 128), data.shape))


@pytest.mark.parametrize("shape", [(4, 3, 1), (2, 2, 1), (4, 1, 2), (4, 0, 1)])
def test_musubis_groups_have_to_be_equal(shape, tmp_path):
    with pytest.raises(ValueError, match="block size cannot be known"):
        float8.load(write(tmp_path, {"a.weight": fp8_data(4, 8), "a.scale_weight": torch.ones(shape)}))


@pytest.mark.parametrize("scheme", ["TENSOR", "BLOCK", "compressed-tensors"])
def test_mistrals_own_layout(scheme, tmp_path):
    data, scale = fp8_data(8, 8), torch.rand(()) if scheme == "TENSOR" else torch.rand(2, 2)
    settings = {"qformat_weight": "fp8_e4m3", "qscheme_weight": scheme, "qscheme_act": scheme}
    params = {"quantization": settings | {"block_size_out": 5, "block_size_in": 6}}
    if scheme == "compressed-tensors":
        group = {"targets": ["Linear"], "weights": {"strategy": "block", "block_structure": [5, 6]}}
        params = {"quantization_config": {"config_groups": {"a": group | {"input_activations": {"dynamic": True}}}}}
    tensors = {"attention.wq.weight": data, "attention.wq.qscale_weight": scale}
    tensors |= {"attention.wq.qscale_act": torch.tensor(0.5)} if scheme == "TENSOR" else {}
    write(tmp_path, tensors | {"attention.k_fake_quantizer.qscale_act": torch.ones(())}, BLOCKS)
    (tmp_path / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    (tmp_path / "params.json").write_text(json.dumps(params))
    cache_scale, weight = float8.load(tmp_path).values()
    assert_equal(values(weight), data.float() * (scale if scheme == "TENSOR" else spread(scale, (5, 6), data.shape)))
    assert (cache_scale.item(), weight.recipe.activations) == (1, "static" if scheme == "TENSOR" else "auto")


def test_tensors_that_share_one_scale(tmp_path):
    shards = {f"table.shard_{i}.weight": fp8_data(200, 4) for i in range(2)}
    state = float8.load(write(tmp_path, shards | {"table.weight_scale": torch.tensor([0.25]).bfloat16()}, BLOCKS))
    assert_same_state({key: values(w) for key, w in state.items()}, {key: w.float() / 4 for key, w in shards.items()})
    with pytest.raises(ValueError, match="its scale is missing"):  # the scale is the table's own
        float8.load(edit_tensors(tmp_path, {"table.weight": fp8_data(4, 4)}))
