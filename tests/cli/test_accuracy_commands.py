"""`float8 quantize --calibration` and `--include`, and `float8 compare`."""

import json
import unicodedata

import pytest
import torch
from architectures import build, transformers
from checkpoint_support import edit_tensors
from support import ROOT, assert_same_storage

import float8
from float8 import Float8Tensor, Recipe
from float8.cli import main, text_files

TEXT = "Café au lait.\n" + (ROOT / "tests/model/sample_text_gpl3.txt").read_text("utf-8")[:3000].strip()
SMALL = ("--window-size", 32, "--device", "cpu")


def dense_folder(folder, name):
    """A tiny model whose tokenizer gives a token for each character, after one that begins the text."""
    import tokenizers

    vocabulary = {"<unk>": 0, "<s>": 1} | {chr(code): code - 30 for code in range(32, 127)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>").save_pretrained(folder)
    build(name, initializer_range=0.1).save_pretrained(folder)
    return folder


@pytest.fixture
def text(tmp_path):
    (file := tmp_path / "text.txt").write_text(TEXT, "utf-8")
    return file


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


def fp8_names(folder):
    return {name for name, w in float8.from_pretrained(folder).named_parameters() if isinstance(w, Float8Tensor)}


@pytest.mark.parametrize(("name", "format"), [("gpt2", "native"), ("mixtral", "compressed-tensors")])
def test_calibration_lowers_the_kl_that_compare_shows(name, format, text, tmp_path, run):
    dense = dense_folder(tmp_path / "dense", name)
    run("quantize", dense, tmp_path / "nearest", "--format", format)
    run("quantize", dense, tmp_path / "fitted", "--format", format, "--calibration", text, *SMALL)
    assert fp8_names(tmp_path / "fitted") == fp8_names(tmp_path / "nearest")

    def compare(folder, *options):
        return json.loads(run("compare", dense, tmp_path / folder, "--json", "--windows", 16, *SMALL, *options))

    nearest, fitted = compare("nearest", "--no-layers"), compare("fitted")
    assert 0 < fitted["kl"] < nearest["kl"] and fitted["tokens"] == 16 * 32 and nearest["layers"] == []
    assert {layer["name"] for layer in fitted["layers"]} == fp8_names(tmp_path / "fitted")
    if format == "native":
        assert compare("fitted", "--no-layers", "--activations", "none")["kl"] < 0.8 * fitted["kl"]
        assert "top-1 agreement" in run("compare", dense, tmp_path / "fitted", "--text", text, *SMALL)


def test_calibration_gives_the_bytes_of_the_function(text, tmp_path, run):
    dense = dense_folder(tmp_path / "dense", "llama")
    text.write_text(words := " ".join(TEXT.split()[1:])[:92] + ".")
    choices = ("--activations", "static", "--include", "lm_head", "--exclude", "*.self_attn")
    assert "Fitting to 96 tokens" in run("quantize", dense, tmp_path / "out", "--calibration", text, *choices, *SMALL)
    expected, static = float8.from_pretrained(dense), Recipe(activations="static")
    batches = [torch.tensor([[1, *(ord(c) - 30 for c in words[start : start + 31])]]) for start in (0, 31, 62)]
    float8.quantize_(expected, static, overrides={"lm_head": static, "*.self_attn": None}, batches=batches)
    stored = {name: w for name, w in float8.load(tmp_path / "out").items() if isinstance(w, Float8Tensor)}
    assert len(stored) == 4 and (tmp_path / "out/tokenizer.json").exists()
    for name, w in stored.items():
        assert_same_storage(w, expected.get_parameter(name))
        assert w.input_scale == expected.get_parameter(name).input_scale


@pytest.mark.parametrize("format", ["native", "compressed-tensors"])
def test_calibration_keeps_tensors_that_transformers_has_no_use_for(format, text, tmp_path, run):
    dense = edit_tensors(dense_folder(tmp_path / "dense", "llama"), {"mtp.fc.weight": (w := torch.randn(8, 8))})
    run("quantize", dense, tmp_path / "out", "--format", format, "--calibration", text, "--windows", 1, *SMALL)
    assert torch.equal(float8.load(tmp_path / "out")["mtp.fc.weight"], w)


@pytest.mark.parametrize("has_config", [True, False])
def test_include_adds_to_the_default_choice(has_config, tmp_path, run):
    dense = dense_folder(tmp_path / "dense", "llama")
    if not has_config:
        (dense / "config.json").unlink()
    choices = ("--include", "lm_head", "--include", "*embed*", "--exclude", "model.layers.0.self_attn")
    run("quantize", dense, tmp_path / "out", *choices)
    stored, original = float8.load(tmp_path / "out"), float8.load(dense)
    names = [name for name, w in stored.items() if isinstance(w, Float8Tensor)]
    assert {name.split(".")[-2] for name in names} == {"lm_head", "embed_tokens", "gate_proj", "up_proj", "down_proj"}
    for name in names:
        assert_same_storage(stored[name], float8.quantize(original[name]))


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", " \r") + "\r\r",
        unicodedata.normalize("NFD", TEXT),
    ],
    ids=["bom", "crlf", "cr", "nfd"],
)
def test_a_text_reads_the_same_however_it_was_saved(saved, text):
    text.write_bytes(saved.encode())
    assert text_files.read_text(text) == TEXT


def test_refusals(text, tmp_path, run):
    dense, out = dense_folder(tmp_path / "dense", "llama"), tmp_path / "out"
    build("llama").save_pretrained(tmp_path / "bare")
    build("vit").save_pretrained(tmp_path / "vit")
    (tmp_path / "empty").write_text("\n")
    torch.save(build("llama").state_dict(), tmp_path / "alone.pt")
    (tmp_path / "wide").write_text(TEXT, "utf-16")
    for arguments, message in [
        ((dense, out, "--activations", "static"), "needs --calibration"),
        ((dense, out, "--include", "head"), "--include head matches no key"),
        ((dense, out, "--include", "model.norm"), "no dense weight that can be quantized"),
        ((dense, out, "--calibration", tmp_path / "missing"), "No such file"),
        ((dense, out, "--calibration", tmp_path / "empty"), "has no text"),
        ((dense, out, "--calibration", tmp_path / "wide"), "save it as UTF-8"),
        ((tmp_path / "bare", out, "--calibration", text, *SMALL), "has no tokenizer"),
        ((tmp_path / "alone.pt", out, "--calibration", text), "what model it is. The command needs a folder"),
        ((tmp_path / "vit", out, "--calibration", text, *SMALL), "does not run on text alone"),
    ]:
        assert message in run("quantize", *arguments, status=1)
    assert not out.exists()
