"""`save`: what it takes, what it writes, and what it leaves when it fails."""

import json
import os
import sys

import pytest
import safetensors.torch
import stored_cases
import torch
from checkpoint_support import FOREIGN, assert_same_state, contents, expected, fp8_data, mlp, raw, tiny
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st
from support import (
    DENSE_DTYPES,
    E5M2,
    FNUZ,
    FP8_DTYPES,
    GRANULARITIES,
    assert_equal,
    quick,
    relative_error,
    run_python,
    weight,
)

import float8
from float8 import Float8Tensor, Recipe
from float8.cli import main


def test_the_stored_format(tmp_path):
    w = float8.quantize(torch.ones(4, 6), Recipe((2, 4), "static", activation_cap=9.5), input_scale=0.5).t()
    float8.save({"a.weight": w, "b.weight": w, "a.bias": torch.ones(4).half()}, tmp_path / "m.safetensors")
    tensors, metadata = raw(tmp_path / "m.safetensors")
    lines = [f"{key} {tensor.dtype} {list(tensor.shape)}" for key, tensor in sorted(tensors.items())]
    assert_expected_inline(
        "\n".join(lines + [f"{key}: {text}" for key, text in sorted(metadata.items())]),
        """\
a.bias torch.float16 [4]
a.weight torch.float8_e4m3fn [4, 6]
a.weight_input_scale torch.float32 []
a.weight_scale torch.float32 [2, 2]
float8: {"version":1,"weights":{"a.weight":{"granularity":[2,4],"activations":"static","dtype":"float8_e4m3fn","fast_accumulation":false,"activation_cap":9.5,"original_dtype":"float32","transposed":true}},"ties":{"b.weight":"a.weight"}}
format: pt""",
    )


@quick
@given(
    shape=st.lists(st.integers(0, 9), min_size=2, max_size=4),
    granularity=st.sampled_from(GRANULARITIES),
    activations=st.sampled_from(["auto", "dynamic", "static", "none"]),
    fp8=st.sampled_from(FP8_DTYPES),
    dtype=st.sampled_from(DENSE_DTYPES),
    view=st.sampled_from([lambda w: w, lambda w: w.mT, lambda w: w[..., 1:, ::2], lambda w: w.mT[..., 2:, :]]),
)
def test_any_weight_comes_back(shape, view, tmp_path, **options):
    state = {"w": view(weight(*shape, **options))}
    float8.save(state, tmp_path / "w.safetensors")
    assert_same_state(float8.load(tmp_path / "w.safetensors"), state)


def test_plain_tensors_of_any_kind_come_back(device, tmp_path):
    base = torch.randn(5, 3, device=device)
    state = {"a": base, "turned": base.T, "row": base[1], "flags": base > 0, "step": torch.tensor(7), "é": base[:0]}
    state |= {
        "fp8": fp8_data(3, 3),
        "complex": torch.randn(2, dtype=torch.complex64).conj(),
        "w": weight(4, 4, device=device),
    }
    float8.save(state, tmp_path)
    assert_same_state(loaded := float8.load(tmp_path, device), state)
    assert {tensor.device.type for tensor in loaded.values()} == {device}


def test_ties_are_stored_once(tmp_path):
    float8.save(stored_cases.quantized("layouts"), tmp_path)
    state = float8.load(tmp_path)
    assert state["tied_to_capped.weight"] is state["capped.weight"]
    assert state["tied_to_dense.weight"] is state["dense.weight"]
    assert not [key for key in raw(tmp_path / "model.safetensors")[0] if key.startswith("tied") and "weight" in key]


def test_a_compiled_model_has_the_same_keys(tmp_path):
    float8.save(torch.compile(model := mlp()), tmp_path)
    float8.load_(torch.compile(other := mlp()), tmp_path)
    assert float8.load(tmp_path).keys() == model.state_dict().keys()
    assert_same_state(other.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("state", "path", "options", "message"),
    [
        (lambda: {"w": weight(2, 2), "w_scale": torch.ones(1)}, "out", {}, "w_scale cannot be saved beside"),
        (lambda: {"w": fp8_data(2, 2), "w_scale": torch.ones(1)}, "out", {}, "make a Float8Tensor"),
        (lambda: {"w": torch.ones(1, device="meta")}, "out", {}, "w is on the meta device"),
        (lambda: {"epoch": 3}, "out", {}, "'epoch' is a int"),
        (lambda: {"w": torch.ones(2).to_sparse()}, "out", {}, "plain tensor"),
        (lambda: {"w": torch.ones(1, dtype=torch.complex128)}, "out", {}, "cannot store w"),
        (lambda: weight(2, 2), "out", {}, "a model, a pipeline or a state dict"),
        (dict, "out.pt", {}, "ends in .safetensors"),
        (dict, "out.safetensors", {"format": "fp8"}, "needs a config.json"),
        (dict, "out", {"format": "gguf"}, "format must be one of"),
        (dict, "out", {"max_shard_size": "5GB"}, "number of bytes"),
    ],
)
def test_what_cannot_be_saved(state, path, options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        float8.save(state(), tmp_path / path, **options)
    assert not list(tmp_path.iterdir())


def test_saving_over_a_folder_replaces_the_weights_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "config.json").write_text('{"width": 3, "quantization_config": {"quant_method": "fp8"}}')
    for size, count in ((10**9, 1), (100, 3), (4400, 2), (10**9, 1)):
        float8.quantize_(model := mlp())
        float8.save(model, tmp_path, max_shard_size=size)
        assert_same_state(float8.load(tmp_path), model.state_dict())
        assert len(list(tmp_path.iterdir())) == 2 + count + (count > 1)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert json.loads((tmp_path / "config.json").read_text()) == {
        "width": 3,
        "quantization_config": {"quant_method": "float8"},
    }


@pytest.mark.parametrize("name", ["model.safetensors", "folder"])
def test_saving_over_the_file_that_the_model_came_from(name, tmp_path):
    float8.quantize_(model := mlp())
    float8.save(model, tmp_path / name)
    float8.load_(loaded := mlp(device="meta"), tmp_path / name)
    float8.save(loaded, tmp_path / name)
    assert_same_state(float8.load(tmp_path / name), model.state_dict())
    float8.save(mlp(), tmp_path / name)
    assert_same_state(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["model.safetensors", "folder"])
def test_a_full_disk_changes_nothing(name, tmp_path):
    resource = pytest.importorskip("resource")
    float8.save(mlp(), tmp_path / name, max_shard_size=100)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            float8.save({"a": torch.ones(9), "b": torch.ones(2**21)}, tmp_path / name, max_shard_size=100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_kill_at_any_step_leaves_a_whole_checkpoint(tmp_path):
    output = run_python(
        f"""
        import itertools, os, pathlib, shutil, signal, sys, torch, float8
        from float8.checkpoint.io.file_names import COMMITTED

        def state(rows):  # the same shapes, so that only the config tells the blocks apart
            return {{f"{{i}}.weight": float8.quantize(torch.randn(8, 8), float8.Recipe((rows, 8))) for i in range(2)}}

        def which(path):
            loaded = float8.load(path)
            (name,) = [n for n, s in states.items() if s.keys() == loaded.keys() and all(torch.equal(loaded[k], s[k]) for k in s)]
            return name

        states = {{"old": state(4), "new": state(5)}}
        root = pathlib.Path({str(tmp_path)!r}, "root")
        for name, format, old_size, new_size in [("m.safetensors", "native", 1, 1), ("", "fp8", 1, 1), ("", "fp8", 999, 1)]:
            seen = []
            for step in itertools.count():
                shutil.rmtree(root, ignore_errors=True)
                float8.save(states["old"], root / name, format, max_shard_size=old_size)
                if not (child := os.fork()):
                    steps = itertools.count()
                    events = ("open", "os.rename", "os.remove", "os.link")
                    sys.addaudithook(lambda e, _: e in events and next(steps) == step and os.kill(os.getpid(), signal.SIGKILL))
                    float8.save(states["new"], root / name, format, max_shard_size=new_size)
                    os._exit(0)
                was_killed = os.waitpid(child, 0)[1] != 0
                seen.append(which(root / name))
                if (root / COMMITTED).exists():  # other programs, which do not look there, see no mixture either
                    shutil.rmtree(view := root.with_name("view"), ignore_errors=True)
                    shutil.copytree(root, view, ignore=shutil.ignore_patterns(".*"))
                    if (view / "model.safetensors").exists() or (view / "model.safetensors.index.json").exists():
                        which(view)
                float8.save(states["old"], root / name, format)
                assert which(root / name) == "old" and not (root / COMMITTED).exists()
                if not was_killed:
                    break
            print(*(name for name, _ in itertools.groupby(seen)))
        """,
        OMP_NUM_THREADS="1",
    )
    assert output.splitlines() == ["old new"] * 3


def test_a_file_system_without_hard_links(tmp_path, monkeypatch):
    def refuse(*args):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    float8.save(model := mlp(), tmp_path, max_shard_size=100)
    assert_same_state(float8.load(tmp_path), model.state_dict())


def test_a_transformers_model_brings_its_config_and_tokenizer(tmp_path):
    tiny("llama", tie_word_embeddings=True).save_pretrained(tmp_path / "dense")
    for name in ("tokenizer.json", "README.md"):
        (tmp_path / "dense" / name).write_text("theirs")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "README.md").write_text("mine")
    float8.quantize_(model := type(tiny("llama")).from_pretrained(tmp_path / "dense").half())
    float8.save(model, tmp_path / "out", "compressed-tensors")
    files = contents(tmp_path / "out")
    assert sorted(files) == [
        "README.md",
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
    ]
    assert (files["README.md"], files["tokenizer.json"]) == (b"mine", b"theirs")
    config = json.loads(files["config.json"])
    assert (config["dtype"], config["architectures"]) == ("float16", ["LlamaForCausalLM"])
    assert "lm_head.weight" not in safetensors.torch.load(files["model.safetensors"])
    assert_expected_inline(
        json.dumps(config["quantization_config"]),
        """{"quant_method": "compressed-tensors", "format": "float-quantized", "quantization_status": "compressed", "config_groups": {"group_0": {"format": "float-quantized", "targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "symmetric": true, "strategy": "channel", "dynamic": false}, "input_activations": {"num_bits": 8, "type": "float", "symmetric": true, "strategy": "token", "dynamic": true}, "output_activations": null}}, "ignore": ["lm_head", "model.embed_tokens"], "kv_cache_scheme": null}""",
    )


@pytest.mark.parametrize(
    ("name", "format"),
    [
        *(
            (name, "compressed-tensors")
            for name in ("ao011_v1_static_tensor", "ao018_wo_row", "ct_mxfp8", "deepseek_block_ragged")
        ),
        *((name, "fp8") for name in ("ao018_dyn_block", "ct_fp8_block_ragged", "hf_fp8_block", "ao018_mxfp8")),
        *((name, "comfy") for name in ("comfy_quant_tensors", "comfy_scaled_fp8", "ct_fp8_static", "plain_cast_e4m3")),
    ],
)
def test_foreign_formats_keep_every_bit(name, format, tmp_path):
    float8.save(state := float8.load(FOREIGN / name), tmp_path, format, max_shard_size=3000, reader="float8")
    assert (len(list(tmp_path.glob("*.safetensors"))) == 1) == (format == "comfy")
    assert_same_state(loaded := float8.load(tmp_path), state)
    for key, values in expected(name).items():
        assert_equal(loaded[key].dequantize(torch.float32), values)


def experts():
    return weight(2, 200, 40)


@pytest.mark.parametrize(
    ("format", "name", "make", "message", "result"),
    [
        ("fp8", "a.weight", lambda: weight(200, 40), "granularity='row'", Recipe("block")),
        ("fp8", "experts.up", experts, "granularity='row'", Recipe("block")),
        ("fp8", "a.weight", lambda: weight(9, 9, granularity="block", activations="static"), "activations='static'", Recipe("block")),
        ("comfy", "a.weight", lambda: weight(9, 9), "granularity='row'", Recipe("tensor")),
        ("comfy", "a.weight", lambda: weight(9, 9, granularity="tensor", fp8=FNUZ), "dtype=float8_e4m3fnuz", Recipe("tensor")),
        ("compressed-tensors", "a.weight", lambda: weight(9, 9, fp8=E5M2), "dtype=float8_e5m2", Recipe()),
        ("compressed-tensors", "a.weight", lambda: float8.quantize(torch.randn(9, 9), Recipe(activation_cap=3)), "activation_cap=3", Recipe()),
        ("compressed-tensors", "a.weight", lambda: weight(9, 9).t(), "a transposed weight", None),
        ("compressed-tensors", "experts.up", experts, "stacked experts", None),
        ("fp8", "a.weight", lambda: stored_cases.quantized("layouts")["convolution"].weight, "a convolution", None),
        ("compressed-tensors", "embed_tokens.weight", lambda: weight(9, 9), "an embedding", None),
        ("comfy", "a.in_proj_weight", lambda: weight(9, 9, granularity="tensor"), "a weight that is not a Linear", None),
    ],
)  # fmt: skip
def test_what_a_format_cannot_hold_needs_requantize(format, name, make, message, result, tmp_path):
    with pytest.raises(ValueError, match=f"{name}: the {format} format cannot hold {message}.*requantize=True"):
        float8.save({name: (w := make())}, tmp_path, format)
    assert not list(tmp_path.iterdir())
    float8.save({name: w}, tmp_path, format, requantize=True, reader="float8")
    loaded = float8.load(tmp_path)[name]
    assert (loaded.recipe if isinstance(loaded, Float8Tensor) else None) == result
    is_rounded = result is not None and (result.granularity, result.dtype) != (w.recipe.granularity, w.recipe.dtype)
    wanted = float8.quantize(w, result) if is_rounded else w
    assert_equal(loaded.dequantize(torch.float32) if result else loaded, wanted.dequantize(torch.float32))


def test_other_readers_give_the_same_logits_without_this_package(tmp_path):
    pytest.importorskip("compressed_tensors")
    recipes = {
        "weights": Recipe(activations="none"),
        "row": Recipe(activations="dynamic"),
        "static": Recipe("tensor", "static"),
        "block": Recipe("block", "dynamic"),
        "group": Recipe((1, 32), "none"),
        "mixed": Recipe("tensor", "dynamic"),
        "fp8": Recipe("block"),
    }
    ids, wanted, dense = torch.arange(16)[None], {}, {}
    for name, recipe in recipes.items():
        model = tiny(
            "llama", hidden_size=128, intermediate_size=256, tie_word_embeddings=name == "row", initializer_range=0.1
        )
        dense[name] = model(ids).logits
        if name == "mixed":
            float8.quantize_(model, Recipe(activations="none"), lambda _, name: "mlp" in name)
        float8.quantize_(model, recipe, input_scales=float8.calibrate(model, [ids]) if name == "static" else None)
        float8.save(model, tmp_path / "native")
        format = "fp8" if name == "fp8" else "compressed-tensors"
        options = ["--format", format, "--max-shard-size", "100KB", "--reader", "transformers"]
        assert main(["convert", str(tmp_path / "native"), str(tmp_path / name), *options]) == 0
        wanted[name] = model(ids).logits
    run_python(
        """
        import pathlib, sys, torch, transformers
        sys.modules["float8"] = None
        logits = {}
        try:
            transformers.AutoModelForCausalLM.from_pretrained("native")
            sys.exit("it would run without its scales")
        except ValueError as error:
            assert "float8.from_pretrained" in str(error)
        for folder in set(pathlib.Path().iterdir()) - {pathlib.Path("native")}:
            model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
            assert not any(report.values()), (folder, report)
            logits[folder.name] = model(torch.arange(16)[None]).logits.detach()
        torch.save(logits, "logits.pt")
        """,
        cwd=tmp_path,
        CUDA_VISIBLE_DEVICES="",
    )
    logits = torch.load(tmp_path / "logits.pt")
    errors = {name: relative_error(logits[name], wanted[name]) for name in recipes}
    assert max(errors.values()) < 1e-4, errors
    assert min(relative_error(dense[name], wanted[name]) for name in recipes) > 1e-2


@pytest.mark.parametrize("fp8", FP8_DTYPES)
def test_negative_scales_are_saved_with_the_same_values(fp8, tmp_path):
    w = weight(7, 50, granularity=(3, 20), fp8=fp8)
    w.qdata.view(torch.uint8)[0] = 0
    signed = Float8Tensor(w.qdata, w.scale * torch.tensor([-1.0, 1, -1]), w.recipe, torch.float32)
    float8.save({"w": signed}, tmp_path)
    assert_equal(float8.load(tmp_path)["w"].dequantize(), signed.dequantize())


@pytest.mark.parametrize(
    ("state", "format", "message"),
    [
        (lambda w: {"w": Float8Tensor(w.qdata, w.scale / 0)}, "native", "w: its scales hold NaN or inf"),
        (lambda w: {"w": Float8Tensor(w.qdata, w.scale, Recipe("row", "static"), input_scale=torch.zeros(1))}, "native", "w: its input scale"),
        (lambda w: {"a.weight": w, "a.gain_scale": torch.ones(1)}, "compressed-tensors", "not open again: .*a.gain_scale"),
        (lambda w: {"a.weight": w, "b.weight": w.qdata}, "compressed-tensors", "not open again: .*b.weight"),
    ],
)  # fmt: skip
def test_what_would_not_open_is_not_saved(state, format, message, tmp_path):
    float8.save(mlp(), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        float8.save(state(weight(4, 4)), tmp_path, format)
    assert contents(tmp_path) == before
