"""What the command line writes opens with stock tools, and the advice of its errors works."""

import importlib.metadata
import json
import shlex

import architectures
import every_architecture
import pytest
import served_architectures
import torch
from checkpoint_support import FOREIGN, copy_of, raw, tiny
from denoisers import flux_pipeline
from support import assert_equal, relative_error
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import float8
from float8 import Float8Tensor
from float8.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        capsys.readouterr()
        result, printed = main(shlex.split(command)), "".join(capsys.readouterr())
        assert result == status, printed
        return printed

    return run


def format_of(run, path):
    return json.loads(run(f"inspect {path} --json"))["format"]


def test_version_of_a_checkout_that_is_not_installed(capsys, monkeypatch):
    monkeypatch.setattr(importlib.metadata.Distribution, "discover", lambda **query: iter(()))
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == "float8 (not installed)\n"


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"float8 {importlib.metadata.version('float8')}\n"


@pytest.mark.parametrize("name", ["tied_llama", "t5", "vit", "bert", "whisper", "qwen2_moe"])
def test_transformers_opens_the_default_output_by_itself(name, run):
    (model := architectures.build(name).bfloat16()).save_pretrained("dense")
    assert "The format is compressed-tensors.\n" in run("quantize dense out")
    stock, info = type(model).from_pretrained("out", output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert not any(isinstance(parameter, Float8Tensor) for parameter in stock.parameters())
    own = float8.from_pretrained("out", activations="dynamic")
    actual, expected = (architectures.logits(each).float() for each in (stock, own))
    assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("gpt2", "out", "a transposed weight"),
        ("gpt_oss", "out", "transposed experts"),
        ("llama", "out --dtype e5m2", "cannot hold --dtype e5m2"),
        ("llama", "out --granularity 1x16", "vLLM does not support"),
        ("llama", "out.safetensors", "needs a folder"),
        ("bert", "out --include cls.predictions.transform", "vLLM needs dense"),
    ],
)
def test_otherwise_it_writes_the_native_format_and_says_why(name, arguments, reason, run):
    architectures.build(name).save_pretrained("dense")
    assert reason in run(f"quantize dense {arguments}").partition("The format is native")[2]
    assert format_of(run, arguments.split()[0]) == "native"


@pytest.mark.parametrize(
    ("reader", "format"), [("vllm", "compressed-tensors"), ("comfyui", "comfy"), ("float8", "native")]
)
def test_a_reader_gets_the_format_that_it_opens(reader, format, run):
    tiny("llama").save_pretrained("dense")
    run(f"quantize dense out --reader {reader}")
    run(f"convert out again --reader {reader}")
    assert format_of(run, "out") == format_of(run, "again") == format


def test_transformers_runs_a_part_of_the_default_output(run):
    (model := architectures.build("t5")).save_pretrained("dense")
    run("quantize dense out")
    ids = torch.arange(3, 11)[None]
    actual, expected = (each.encoder(ids)[0] for each in (type(model).from_pretrained("out"), model))
    assert (actual - expected).norm() < 0.06 * expected.norm()


def test_it_says_when_only_servers_open_the_output(run):
    served_architectures.build("granite_hybrid").save_pretrained("dense")
    assert "Servers open it, but transformers drops the scales" in run("quantize dense out")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("nomic_bert", ""), ("nomic_bert", "--format fp8 --granularity block"), ("qwen4_exp_text", "")],
)
def test_transformers_refuses_what_it_would_dequantize_without_scales(name, arguments, run):
    """The first splits a fused layer while it loads. The second has a layer whose name ends in "weight"."""
    model = every_architecture.build(name, MODEL_MAPPING_NAMES[name])
    model.save_pretrained("dense")
    run(f"quantize dense out {arguments}")
    with pytest.raises(ValueError, match=r"drops the scales of \S+ when it dequantizes"):
        type(model).from_pretrained("out")
    weights = float8.from_pretrained("out").state_dict()
    assert all(relative_error(weights[key], each) < 0.04 for key, each in model.state_dict().items() if each.ndim == 2)


@pytest.mark.parametrize("name", ["tied_llama", "gpt2"])
def test_a_tied_head_can_be_named(name, run):
    (model := architectures.build(name)).save_pretrained("dense")
    run("quantize dense without --exclude lm_head")
    run("quantize dense out --include lm_head")
    float8.quantize_(model, overrides={"lm_head": float8.Recipe()})
    loaded = float8.from_pretrained("out")
    assert (
        isinstance(loaded.lm_head.weight, Float8Tensor)
        and loaded.lm_head.weight is loaded.get_input_embeddings().weight
    )
    assert_equal(architectures.logits(loaded), architectures.logits(model))


@pytest.mark.parametrize("format", ["native", "compressed-tensors"])
@pytest.mark.parametrize("family", ["mixtral", "llama4", "qwen3_vl_moe"])
def test_dense_is_what_transformers_would_save(family, format, run, tmp_path):
    float8.quantize_(model := served_architectures.build(family).bfloat16())
    float8.save(model, "fp8", format, reader="float8")
    run("convert fp8 out --format dense")
    float8.dequantize_(model)
    model.save_pretrained("expected")
    actual, expected = (raw(tmp_path / folder / "model.safetensors")[0] for folder in ("out", "expected"))
    assert actual.keys() == expected.keys() and "float8" not in (tmp_path / "out/config.json").read_text()
    for key, tensor in type(model).from_pretrained("out").state_dict().items():
        assert_equal(tensor, model.state_dict()[key])


@pytest.mark.parametrize("name", ["tied_llama", "gpt2", "gpt_oss"])
def test_dense_makes_bfloat16_of_a_float32_model(name, run):
    float8.quantize_(model := architectures.build(name))
    float8.save(model, "fp8")
    run("convert fp8 out --format dense")
    float8.dequantize_(model)
    loaded = type(model).from_pretrained("out").state_dict()
    for key, tensor in model.state_dict().items():
        assert_equal(loaded[key], tensor.bfloat16())


@pytest.mark.parametrize("sample", sorted(path.parent.name for path in FOREIGN.glob("*/expected.safetensors")))
def test_dense_takes_every_format(sample, run, tmp_path):
    source = copy_of(sample, tmp_path)
    run(f"convert {sample} out --format dense")
    dense, _ = raw(tmp_path / "out/model.safetensors")
    fp8 = {key: w for key, w in float8.load(source).items() if isinstance(w, Float8Tensor)}
    assert fp8 and not [key for key in dense if key.endswith(("_scale", "_scale_inv"))]
    for key, w in fp8.items():
        assert_equal(dense[key], w.float().dequantize().bfloat16())


def test_a_pipelines_models_can_be_named_and_made_dense_again(run):
    flux_pipeline().save_pretrained("dense")
    assert "--include takes one" in run("quantize dense fp8 --exclude transformer", status=1)
    run("quantize dense fp8 --exclude transformer --exclude vae --include text_encoder_2")
    assert [format_of(run, f"fp8/{name}") for name in ("transformer", "text_encoder_2")] == ["dense", "native"]
    float8.save(float8.from_pretrained("fp8", tokenizer=None, tokenizer_2=None), "saved")
    run("convert saved out --format dense")
    loaded = float8.from_pretrained("out", tokenizer=None, tokenizer_2=None)
    assert format_of(run, "out/text_encoder_2") == "dense" and loaded.text_encoder_2.dtype == loaded.transformer.dtype


CT = "--format compressed-tensors"


@pytest.mark.parametrize(
    ("kind", "command", "advice", "followed"),
    [
        ("gpt2", f"quantize dense out {CT} --requantize", "transposed weight. Use --format native\n", "--format native"),
        ("gpt_oss", f"quantize dense out {CT}", "--requantize to leave such weights dense", "--requantize"),
        ("llama", f"quantize dense out {CT} --dtype e5m2", "Use --dtype e4m3fn", "--dtype e4m3fn"),
        ("llama", "quantize dense out --format fp8 --granularity row", "Use --granularity block", "--granularity block"),
        ("llama", "quantize dense out --format fp8 --granularity 96x96", "--granularity row and compressed-tensors", f"--granularity row {CT}"),
        ("llama", f"quantize dense out {CT} --granularity 1x16", "Use --granularity row", "--granularity row"),
        ("llama", f"quantize dense out {CT} --granularity 1x16", "'float8' or 'other' (--reader)", "--reader other"),
        ("llama", f"quantize dense out {CT} --exclude *.q_proj", "leave them all dense", "--exclude *.[kv]_proj"),
        ("llama", f"quantize dense out {CT} --granularity 16x16 --activations none", "Use --activations dynamic", "--activations dynamic"),
        ("llama", "quantize dense out --reader vllm --dtype e5m2", "Use --dtype e4m3fn", "--dtype e4m3fn"),
        ("llama", "quantize dense out --format fp8 --granularity 16x16 --include lm_head", "(--exclude)", "--exclude lm_head"),
        ("llama", "quantize dense dense", "pass --overwrite-source", "--overwrite-source"),
        ("llama", "convert fp8 out --format comfy", "(--requantize)", "--requantize"),
        ("llama", f"quantize dense out.safetensors {CT}", "save it to a folder", f"; quantize dense out {CT}"),
        ("llama", "quantize dense out --exclude model", "--exclude leaves no weight", "; quantize dense out"),
        ("llama", "quantize dense out --exclude q_proj", "* stands for any text", "; quantize dense out --exclude *q_proj"),
        ("llama", "quantize fp8 out", "use `float8 convert`", "; convert fp8 out"),
        ("llama", "convert dense out", "use `float8 quantize`", "; quantize dense out"),
        ("llama", f"convert fp8 out {CT}", "`convert --format dense`", f"; convert fp8 b --format dense; quantize b out {CT}"),
    ],
)  # fmt: skip
def test_an_errors_advice_works(kind, command, advice, followed, run):
    """What follows is added to the command, or after a semicolon takes its place."""
    (model := tiny(kind, hidden_size=128, intermediate_size=128)).save_pretrained("dense")
    float8.quantize_(model, float8.Recipe((1, 16)))
    float8.save(model, "fp8")
    assert advice in run(command, status=1)
    for step in followed.split(";")[1:] or [f"{command} {followed}"]:
        run(step)
    assert format_of(run, "dense" if "overwrite" in followed else "out") != "dense"


def test_layers_that_comfyui_joins_are_rounded_twice_only_on_request(run):
    flux_pipeline().transformer.save_pretrained("dense")
    assert "joins several layers" in run("quantize dense out --format comfy", status=1)
    run("quantize dense out --format comfy --requantize")
    assert format_of(run, "out") == "comfy"
