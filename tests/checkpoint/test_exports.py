"""The "compressed-tensors" and "fp8" formats have the layouts of the hub's checkpoints."""

import copy
import json
import re

import pytest
import torch
from architectures import transformers
from checkpoint_support import assert_same_state, contents, edit_tensors, raw
from served_architectures import FAMILIES, build, logits
from support import assert_equal, codes, relative_error

import float8
from float8 import Float8Tensor, Recipe
from float8.checkpoint.io.data_file import DataFile
from float8.cli import main

GRANULARITIES = {"compressed-tensors": "row", "fp8": "block"}
# transformers has no way to load these experts in fp8.
REFUSED = {(family, format) for family in ("qwen3_vl_moe", "granite_hybrid") for format in GRANULARITIES}
REFUSED |= {("llama4", "fp8")}
every_export = pytest.mark.parametrize(("family", "format"), [(f, g) for f in FAMILIES for g in GRANULARITIES])


def quantized(family, format, activations="auto", experts=True, **changes):
    def is_wanted(module, name):
        return isinstance(module, torch.nn.Linear) and name.endswith("_proj")

    model, recipe = build(family, **changes), Recipe(GRANULARITIES[format], activations)
    float8.quantize_(model, recipe, None if experts and family != "gpt_oss" else is_wanted)
    return model


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def alone(model, folder):
    """transformers' own reading. On a CPU its arithmetic is ours, as long as activations are not quantized."""
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not any(report.values()) and not any(isinstance(each, Float8Tensor) for each in loaded.parameters())
    for parameter in (each for each in loaded.parameters() if each.dtype == torch.bfloat16):
        parameter.data = parameter.data.float()  # older releases leave experts in bfloat16, whatever is asked for
    return loaded


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would run its own fp8 kernels")
@pytest.mark.parametrize("experts", [True, False], ids=["fp8 experts", "dense experts"])
@every_export
def test_transformers_alone_gives_our_logits_or_refuses(family, format, experts, tmp_path):
    if family == "gpt_neox" and not experts:
        pytest.skip("has no experts")
    model = quantized(family, format, "auto" if format == "fp8" else "none", experts)
    for w in (w for w in model.parameters() if isinstance(w, Float8Tensor)):
        # With four bits in each scale, bfloat16 holds every value. Older releases widen experts to it.
        w.scale.view(torch.int32).bitwise_and_(-(1 << 20))
    if experts and (family, format) in REFUSED:
        with pytest.raises(ValueError, match=r"transformers .*experts.*Leave those layers dense"):
            float8.save(model, tmp_path, format, reader="transformers")
        float8.save(model, tmp_path, format, reader="float8")
        with pytest.raises(ValueError, match=r"experts.*Open this checkpoint with float8\.from_pretrained"):
            alone(model, tmp_path)
    else:
        float8.save(model, tmp_path, format, reader="transformers")
        assert relative_error(logits(alone(model, tmp_path)), logits(model)) < 1e-4
        assert relative_error(logits(build(family)), logits(model)) > 3e-3


@every_export
def test_an_export_comes_back_with_every_byte(family, format, tmp_path):
    float8.save(model := quantized(family, format), tmp_path, format, reader="float8")
    with torch.device("meta"):
        empty = type(model)(copy.deepcopy(model.config))
    float8.load_(empty, tmp_path)
    for loaded in (empty, float8.from_pretrained(tmp_path)):
        assert_same_state(loaded.state_dict(), model.state_dict())


@every_export
def test_the_api_and_the_command_line_write_the_same_folder(family, format, tmp_path):
    (model := build(family)).save_pretrained(tmp_path / "dense")
    float8.quantize_(model, Recipe(GRANULARITIES[format]), _without_experts if family == "gpt_oss" else None)
    float8.save(model, tmp_path / "api", format, reader="float8")
    float8.save(model, tmp_path / "native")
    options = ["--format", format, "--reader", "float8"]
    assert main(["convert", str(tmp_path / "native"), str(tmp_path / "converted"), *options]) == 0
    assert main(["quantize", str(tmp_path / "dense"), str(tmp_path / "cli"), *options, "--requantize"]) == 0
    for other in ("cli", "converted"):
        files, wanted = contents(tmp_path / other), contents(tmp_path / "api")
        assert [name for name in {*files, *wanted} if files.get(name) != wanted.get(name)] == []


def _without_experts(module, name):
    return "self_attn" in name


@pytest.mark.parametrize(
    ("family", "key", "part"),
    [
        ("mixtral", "model.layers.0.block_sparse_moe.experts.10.w3", lambda w: w[10, 128:]),
        ("qwen3_vl_moe", "model.language_model.layers.0.mlp.experts.1.gate_proj", lambda w: w[1, :256]),
        ("llama4", "model.layers.0.feed_forward.experts.2.up_proj", lambda w: w[2, :, 128:].T),
    ],
)
def test_experts_have_the_hubs_names(family, key, part, tmp_path):
    float8.save(model := quantized(family, "compressed-tensors"), tmp_path, "compressed-tensors")
    (stack,) = (w for name, w in model.named_parameters() if name.endswith("experts.gate_up_proj"))
    tensors, _ = raw(tmp_path / "model.safetensors")
    assert torch.equal(codes(tensors[f"{key}.weight"]), part(codes(stack)))
    assert_equal(tensors[f"{key}.weight"].float() * tensors[f"{key}.weight_scale"], part(stack.dequantize()))


def test_a_stack_is_read_once(tmp_path, monkeypatch):
    float8.save(quantized("mixtral", "fp8"), tmp_path)
    count, reads, read = len(raw(tmp_path / "model.safetensors")[0]), [], DataFile.read
    monkeypatch.setattr(DataFile, "read", lambda *args: (reads.append(args[1]), read(*args))[1])
    assert main(["convert", str(tmp_path), str(tmp_path / "out"), "--format", "fp8"]) == 0
    assert len(reads) == count


@pytest.mark.parametrize(
    ("format", "recipe"),
    [("fp8", Recipe("block")), ("compressed-tensors", Recipe("block")), ("compressed-tensors", Recipe("tensor"))],
)
def test_scales_that_gate_and_up_share_keep_their_values(format, recipe, tmp_path):
    float8.quantize_(model := build("qwen3_moe", moe_intermediate_size=192), recipe)
    float8.save(model, tmp_path, format, reader="float8")
    loaded = float8.from_pretrained(tmp_path)
    for name, w in model.named_parameters():
        assert_equal(loaded.get_parameter(name).data + 0, w.data + 0)
        assert torch.equal(codes(loaded.get_parameter(name)), codes(w))


@pytest.mark.parametrize("format", GRANULARITIES)
def test_gpt_oss_experts_have_no_place(format, tmp_path):
    float8.quantize_(model := build("gpt_oss"), Recipe(GRANULARITIES[format]))
    with pytest.raises(ValueError, match=r"experts\.down_proj: .* cannot hold transposed experts.*store it densely"):
        float8.save(model, tmp_path, format)
    float8.save(model, tmp_path, format, requantize=True)
    config = quantization_config(tmp_path)
    assert "model.layers.0.mlp.experts" in config.get("ignore", config.get("modules_to_not_convert"))


def test_what_is_dense_is_ignored_under_every_name(tmp_path):
    float8.save(quantized("mixtral", "compressed-tensors", experts=False), tmp_path, "compressed-tensors")
    *names, pattern = quantization_config(tmp_path)["ignore"]
    moe = [f"model.layers.0.{block}.{leaf}" for block in ("block_sparse_moe", "mlp") for leaf in ("experts", "gate")]
    assert [name for name in names if not name.startswith("re:")] == ["lm_head", "model.embed_tokens", *moe]
    matches = [bool(re.match(pattern[3:], f"x.layers.{index}.mlp.experts.0.w1")) for index in (0, 10)]
    assert matches == [True, False]


def test_a_tied_head_is_ignored_and_not_stored(tmp_path):
    config = transformers.BertConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=128)  # fmt: skip
    float8.quantize_(model := transformers.BertForMaskedLM(config).eval(), Recipe(activations="none"))
    float8.save(model, tmp_path, "compressed-tensors")
    assert "cls.predictions.decoder" in quantization_config(tmp_path)["ignore"]
    assert "cls.predictions.decoder.weight" not in raw(tmp_path / "model.safetensors")[0]
    assert relative_error(logits(alone(model, tmp_path)), logits(model)) < 1e-4


def test_only_the_model_knows_what_is_no_linear_layer(tmp_path):
    float8.quantize_(model := build("mixtral"), filter_fn=lambda _, name: name.endswith("mlp.gate"))
    with pytest.raises(ValueError, match=r"gate\.weight: .* cannot hold a weight that is not a Linear layer's"):
        float8.save(model, tmp_path, "compressed-tensors")


def test_stacked_experts_in_an_fp8_folder_still_open(tmp_path):
    (model := quantized("mixtral", "fp8")).save_pretrained(tmp_path)
    float8.save(model.state_dict(), tmp_path, "fp8", reader="float8")
    assert "model.layers.0.mlp.experts.down_proj_scale_inv" in raw(tmp_path / "model.safetensors")[0]
    float8.load_(other := build("mixtral"), tmp_path)
    for loaded in (other, float8.from_pretrained(tmp_path)):
        assert_same_state(loaded.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="drops the scales of stacked experts"):
        alone(model, tmp_path)


def test_qwen3_vls_own_release_has_its_experts_stacked_and_transposed(tmp_path):
    (model := quantized("qwen3_vl_moe", "fp8")).save_pretrained(tmp_path)
    turned = {k: Float8Tensor(w.qdata.mT, w.scale.mT, w.recipe, w.dtype) for k, w in model.state_dict().items() if "experts" in k}  # fmt: skip
    float8.save(model.state_dict() | turned, tmp_path, "fp8", reader="float8")
    assert main(["convert", str(tmp_path), str(tmp_path / "out"), "--format", "fp8", "--reader", "float8"]) == 0
    for folder in (tmp_path, tmp_path / "out"):
        float8.load_(other := build("qwen3_vl_moe"), folder)
        for loaded in (other, float8.from_pretrained(folder)):
            assert_same_state(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("family", ["llama4", "qwen3_moe"])
def test_a_missing_expert_raises(family, tmp_path):
    float8.save(quantized(family, "compressed-tensors"), tmp_path, "compressed-tensors")
    edit_tensors(tmp_path, {key: None for key in raw(tmp_path / "model.safetensors")[0] if "experts.1.up" in key})
    for load in (float8.from_pretrained, lambda folder: float8.load_(build(family), folder)):
        with pytest.raises((ValueError, RuntimeError), match=r"experts\.|conversion of the weights"):
            load(tmp_path)


def test_a_base_model_takes_an_export_that_has_a_head(tmp_path):
    float8.save(model := quantized("mixtral", "fp8"), tmp_path, "fp8")
    float8.load_(base := build("mixtral").model, tmp_path)
    assert_same_state(base.state_dict(), model.model.state_dict())


def test_an_auto_class_picks_the_text_model_as_transformers_does(tmp_path):
    (model := build("qwen3_5_moe")).save_pretrained(tmp_path)
    wanted = type(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    float8.quantize_(model)
    float8.save(model, tmp_path)
    loaded = float8.from_pretrained(tmp_path, model_class=transformers.AutoModelForCausalLM)
    assert type(loaded) is wanted and wanted.__name__ == "Qwen3_5MoeForCausalLM"
    assert relative_error(logits(loaded), logits(model)) < 1e-5


def test_an_architecture_under_another_model_type(tmp_path):
    float8.save(model := quantized("deepseek_v3", "fp8"), tmp_path, "fp8")
    file = tmp_path / "config.json"
    file.write_text(file.read_text().replace('"deepseek_v3"', '"cousin"'))
    with pytest.raises(ValueError, match=r"model_type 'cousin'.* model_class=transformers\.DeepseekV3ForCausalLM"):
        float8.from_pretrained(tmp_path)
    loaded = float8.from_pretrained(tmp_path, model_class=transformers.DeepseekV3ForCausalLM)
    assert_same_state(loaded.state_dict(), model.state_dict())
