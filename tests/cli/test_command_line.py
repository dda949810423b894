import json
import subprocess
import sys

import pytest
import torch
from checkpoint_support import FOREIGN, assert_same_state, contents, copy_of, edit_json, mlp, tiny, write
from expecttest import assert_expected_inline
from stored_cases import STORE
from support import ROOT, assert_equal, run_python

import float8
from float8 import Float8Tensor, Recipe
from float8.cli import main


@pytest.fixture
def run(capsys, tmp_path):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == status
        return "".join(capsys.readouterr()).replace(str(tmp_path), ".").replace("\\", "/")

    return run


def fp8_keys(state):
    return sorted(key for key, tensor in state.items() if isinstance(tensor, Float8Tensor))


@pytest.mark.parametrize("name", ["gpt2", "llama", "gpt_oss"])
def test_quantize_gives_the_bytes_of_quantize_(name, run, tmp_path):
    (model := tiny(name)).save_pretrained(tmp_path / "dense", max_shard_size=20_000)
    assert f"chooses them in {type(model).__name__}" in run("quantize", tmp_path / "dense", tmp_path / "out")
    float8.quantize_(model)
    state = float8.load(tmp_path / "out")
    assert fp8_keys(state) == fp8_keys(model.state_dict())
    assert_same_state(state, {key: model.state_dict()[key] for key in state})


def test_a_diffusers_model_has_the_same_weights_chosen(run, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.PriorTransformer(num_attention_heads=2, attention_head_dim=16, num_layers=1, embedding_dim=32)
    model.save_pretrained(tmp_path / "dense")
    assert "chooses them in PriorTransformer" in run("quantize", tmp_path / "dense", tmp_path / "out")
    float8.quantize_(model)
    assert_same_state(float8.load(tmp_path / "out"), model.state_dict())


def test_experts_that_are_stored_one_by_one(run, tmp_path):
    (model := tiny("mixtral")).save_pretrained(tmp_path / "dense")
    run("quantize", tmp_path / "dense", tmp_path / "out", "--format", "compressed-tensors")
    state = float8.load(tmp_path / "out")
    float8.quantize_(model)
    assert len(fp8_keys(state)) == 4 + 2 * 3
    assert_equal(
        state["model.layers.0.block_sparse_moe.experts.1.w2.weight"], model.model.layers[0].mlp.experts.down_proj[1]
    )


@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral"])
@pytest.mark.parametrize("lack", ["transformers is not installed", "transformers cannot build Custom"])
def test_names_lead_to_the_same_choice(name, lack, run, tmp_path, monkeypatch):
    tiny(name).save_pretrained(tmp_path / "dense")
    run("quantize", tmp_path / "dense", tmp_path / "by_model")
    edit_json(tmp_path / "dense" / "config.json", lambda config: config.update(architectures=["Custom"]))
    if "installed" in lack:
        monkeypatch.setitem(sys.modules, "transformers", None)
    assert f"by their names and shapes, since {lack}" in run("quantize", tmp_path / "dense", tmp_path / "by_name")
    assert_same_state(float8.load(tmp_path / "by_name"), float8.load(tmp_path / "by_model"))


def test_a_file_without_a_config(run, tmp_path):
    torch.save((model := mlp()).state_dict(), tmp_path / "dense.pt")
    options = ["--granularity", "16x8", "--dtype", "e5m2", "--activations", "none", "--exclude", "2.*"]
    assert_expected_inline(
        run("quantize", tmp_path / "dense.pt", tmp_path / "out.safetensors", *options),
        """\
Weights are chosen by their names and shapes, since there is no config.json.
1 weights quantized: 10.4 kB -> 6.7 kB in ./out.safetensors
100% [##############################]   6.7 kB of 6.7 kB
""",
    )
    float8.quantize_(model, Recipe((16, 8), "none", torch.float8_e5m2), lambda _, name: name == "0")
    assert_same_state(float8.load(tmp_path / "out.safetensors"), model.state_dict())


def test_a_pickled_tie_to_an_embedding_stays(run, tmp_path):
    shared = torch.randn(16, 16)
    torch.save({"embed.weight": shared, "out.weight": shared, "a.weight": torch.randn(16, 16)}, tmp_path / "dense.pt")
    run("quantize", tmp_path / "dense.pt", tmp_path / "out")
    state = float8.load(tmp_path / "out")
    assert fp8_keys(state) == ["a.weight"] and state["out.weight"] is state["embed.weight"]


@pytest.mark.parametrize(
    ("format", "granularity"), [("compressed-tensors", "row"), ("fp8", "block"), ("comfy", "tensor")]
)
def test_each_format_has_a_default_recipe(format, granularity, run, tmp_path):
    (model := tiny("llama", hidden_size=128, intermediate_size=128)).save_pretrained(tmp_path / "dense")
    run("quantize", tmp_path / "dense", tmp_path / "out", "--format", format, "--max-shard-size", "30KB")
    float8.quantize_(model, Recipe(granularity))
    assert_same_state(float8.load(tmp_path / "out"), model.state_dict())


def test_refusals(run, tmp_path):
    dense, out = write(tmp_path / "dense", {"a.weight": torch.ones(8, 8)}), tmp_path / "out"
    broken = write(tmp_path / "broken", {"a.weight": torch.ones(8, 8), "b.weight": torch.full((8, 8), torch.nan)})
    fp8 = copy_of("ao014_safetensors_colon", tmp_path)
    commands = [
        ("quantize", broken, out),
        ("quantize", dense, out, "--exclude", "weight"),
        ("quantize", dense, out, "--format", "comfy", "--granularity", "row"),
        ("quantize", fp8, out),
        ("convert", dense, out),
        ("convert", fp8, out, "--format", "fp8"),
    ]
    assert_expected_inline(
        "".join(run(*command, status=1) for command in commands),
        """\
Weights are chosen by their names and shapes, since there is no config.json.
float8: error: ./broken/model.safetensors: b.weight: the tensor holds NaN or inf, which an fp8 weight cannot store
float8: error: --exclude weight matches no key of ./dense; * stands for any text
float8: error: the comfy format cannot hold --granularity row. Use --granularity tensor or --format native
float8: error: ./ao014_safetensors_colon has no weights to quantize; it is fp8 already, so use `float8 convert`
float8: error: ./dense has no fp8 weights; use `float8 quantize`
float8: error: 0.weight: the fp8 format cannot hold granularity='row'. Pass requantize=True (--requantize) to use granularity='block'
""",
    )
    assert not out.exists()


def test_convert_carries_side_files_and_may_work_in_place(run, tmp_path):
    folder = copy_of("modelopt_fp8_per_channel", tmp_path)
    (folder / "tokenizer.json").write_text("{}")
    for out in (tmp_path / "out", folder):
        run("convert", folder, out, "--format", "compressed-tensors")
        assert sorted(contents(out)) == ["config.json", "model.safetensors", "tokenizer.json"]
        assert_same_state(float8.load(out), float8.load(FOREIGN / folder.name))


def test_inspect_reads_no_tensor(run, monkeypatch):
    monkeypatch.setattr("float8.checkpoint.io.data_file.DataFile.read", lambda *_: pytest.fail("read"))
    paths = (STORE / "native-v1" / "sharded", FOREIGN / "ao013_dyn_row_bounds", FOREIGN / "ct_fp8_static")
    assert_expected_inline(
        "".join(run("inspect", path) for path in paths),
        """\
format: native
tensors      size  storage
      1    2.5 kB  float8_e4m3fn for float32, granularity row, activations auto, transposed
      1    2.5 kB  float8_e4m3fn for float32, granularity row, activations dynamic, transposed
      1    2.4 kB  float8_e4m3fn for float32, granularity 5x16, activations auto
      9    2.3 kB  float32
      1    2.3 kB  float8_e4m3fn for float32, granularity tensor, activations static
      1    1.7 kB  float8_e4m3fn for bfloat16, granularity row, activations auto
      1    1.7 kB  float8_e4m3fn for float16, granularity row, activations auto
      1    1.7 kB  float8_e4m3fn for float32, granularity row, activations dynamic, fast accumulation
      1    1.7 kB  float8_e4m3fn for float64, granularity row, activations auto
      1    1.7 kB  float8_e4m3fn for float32, granularity row, activations dynamic, capped at 0.75
      1    1.6 kB  float8_e4m3fn for float32, granularity 5x16, activations static, transposed
      1     256 B  float64
      1     168 B  float8_e4m3fn for float32, granularity 4x10, activations none
      1      64 B  bfloat16
      1      64 B  float16
      2       0 B  tied to another
     25   22.6 kB  in all
format: torchao (torch.save)
tensors      size  storage
      2    5.5 kB  float8_e4m3fn for bfloat16, granularity row, activations auto, capped at 1200.0
      1     160 B  bfloat16
      3    5.7 kB  in all
format: compressed-tensors
tensors      size  storage
      7   17.7 kB  float8_e4m3fn for bfloat16, granularity tensor, activations static
      5    8.0 kB  bfloat16
     12   25.7 kB  in all
""",
    )
    summary = json.loads(run("inspect", FOREIGN / "hf_fp8_block", "--json"))
    summary["tensors"] = dict(list(summary["tensors"].items())[2:4])
    assert_expected_inline(
        json.dumps(summary),
        """{"format": "fp8", "bytes": 41464, "tensors": {"model.layers.0.input_layernorm.weight": {"shape": [64], "dtype": "bfloat16", "transposed": false, "recipe": null, "bytes": 128, "tied_to": null}, "model.layers.0.mlp.down_proj.weight": {"shape": [64, 96], "dtype": "bfloat16", "transposed": false, "recipe": {"granularity": [32, 32], "activations": "auto", "dtype": "float8_e4m3fn", "fast_accumulation": false, "activation_cap": null}, "bytes": 6168, "tied_to": null}}}""",
    )


def test_a_failure_shows_no_traceback(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"abc")
    command = [sys.executable, "-m", "float8", "inspect", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == f"float8: error: {tmp_path / 'model.safetensors'}: the file is truncated\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_checkpoint(tmp_path):
    matrix = torch.randn(2048, 2048, dtype=torch.bfloat16)
    write(tmp_path / "0", {"0.weight": matrix[:256, :256]})
    for count in (2, 20):
        write(tmp_path / str(count), {f"{i}.weight": matrix.clone() for i in range(count)})
    output = run_python(
        f"""
        import contextlib, os, pathlib, re, torch
        from float8.cli import main
        os.chdir({str(tmp_path)!r})

        def kilobytes(field):
            return int(re.search(field + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

        for count in "0", "2", "20":  # the first sets the baseline
            for command in f"quantize {{count}} a", "convert a b --format compressed-tensors", "convert b c --format fp8 --requantize", "convert c d --format dense":
                with contextlib.redirect_stdout(None):
                    assert main([*command.split(), "--max-shard-size", "9MB"]) == 0
            print(kilobytes("VmHWM") * 1024)
        """,
        OMP_NUM_THREADS="1",
        MALLOC_MMAP_THRESHOLD_="131072",  # Otherwise glibc keeps up to 64 MB of freed blocks, in some runs.
    )
    baseline, small, large = map(int, output.split())
    assert max(small, large) - baseline < 9e6 + 3 * matrix.nbytes


@pytest.mark.hub
def test_a_hub_name(run, tmp_path):
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert "36 weights quantized" in run("quantize", name, tmp_path)
    assert (tmp_path / "1_Pooling" / "config.json").exists()
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(tmp_path)).eval()
    float8.load_(model, tmp_path)
    batch = transformers.AutoTokenizer.from_pretrained(tmp_path)("Eight bits are enough.", return_tensors="pt")
    outputs = [
        each(**batch).last_hidden_state.mean(1) for each in (model, transformers.AutoModel.from_pretrained(name))
    ]
    assert torch.cosine_similarity(*outputs).item() > 0.99
