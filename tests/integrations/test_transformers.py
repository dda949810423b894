import copy
import io
import json
import logging
import math
import pickle
import sys
import weakref

import pytest
import safetensors.torch
import torch
from architectures import ARCHITECTURES, build, logits, transformers
from support import ROOT, assert_equal, assert_same_storage, relative_error, run_python

import float8
from float8 import Float8Config, Float8Tensor, Recipe
from float8._compat import _transformers as internals
from float8._compat._transformers import OLDEST_TRANSFORMERS, has_transformers
from float8.cli import main


def fp8_weights(model):
    return {name: w for name, w in model.named_parameters(remove_duplicate=False) if isinstance(w, Float8Tensor)}


def assert_same_model(actual, expected):
    assert type(actual) is type(expected) and fp8_weights(actual).keys() == fp8_weights(expected).keys() != set()
    assert len(list(actual.parameters())) == len(list(expected.parameters()))  # so ties are ties
    for name, w in fp8_weights(actual).items():
        assert_same_storage(w, expected.get_parameter(name))
        assert w.dtype == expected.get_parameter(name).dtype and not w.requires_grad
    assert_equal(logits(actual), logits(expected))


def load_cleanly(loader, folder, **options):
    model, info = loader(folder, output_loading_info=True, **options)
    assert not any(info.values())
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_quantizing_while_loading_is_the_same_as_afterwards(device, tmp_path, name):
    model, recipe = build(name), Recipe((16, 32), "dynamic")
    model.save_pretrained(tmp_path)
    loaded = load_cleanly(
        type(model).from_pretrained, tmp_path, quantization_config=Float8Config(recipe), device_map=device
    )
    float8.quantize_(model.to(device), recipe)
    assert_same_model(loaded, model)


def test_one_dense_weight_is_held_at_a_time(tmp_path, monkeypatch):
    build("llama", num_hidden_layers=3).save_pretrained(tmp_path)
    seen, quantize = [], float8.model.conversion.quantize

    def watched(dense, *args, **kwargs):
        assert not any(storage() for storage in seen)
        seen.append(weakref.ref(dense.untyped_storage()))
        return quantize(dense, *args, **kwargs)

    monkeypatch.setattr(float8.model.conversion, "quantize", watched)
    transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16, quantization_config=Float8Config())
    assert len(seen) == 21


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("route", ["Float8Config", "quantize_", "float8.save", "command line"])
def test_what_is_saved_loads_either_way(tmp_path, name, route):
    model, folder = build(name).bfloat16(), tmp_path / "fp8"
    model.save_pretrained(tmp_path / "dense")
    if route == "Float8Config":
        model = type(model).from_pretrained(tmp_path / "dense", quantization_config=Float8Config())
    else:
        model = type(model).from_pretrained(tmp_path / "dense")
        float8.quantize_(model)
    if route == "command line":  # which keeps the original keys, and experts one by one
        main(["quantize", str(tmp_path / "dense"), str(folder), "--format", "native"])
    else:
        float8.save(model, folder) if route == "float8.save" else model.save_pretrained(folder)
    for loader in (type(model).from_pretrained, float8.from_pretrained):
        assert_same_model(load_cleanly(loader, folder), model)


@pytest.mark.parametrize("disable_mmap", [False, True])
@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz])
def test_stored_bytes_survive_any_way_of_reading_them(tmp_path, fp8, disable_mmap):
    model = build("mixtral")
    float8.quantize_(model, Recipe(dtype=fp8))
    model.save_pretrained(tmp_path / "fp8")
    loaded = type(model).from_pretrained(tmp_path / "fp8", dtype=torch.float16, disable_mmap=disable_mmap)
    assert {parameter.dtype for parameter in loaded.parameters()} == {torch.float16}
    assert_same_model(loaded.half(), model.half())  # which rounds the rotary frequencies of both


def test_a_model_whose_experts_were_stacked_on_loading_keeps_no_loader(tmp_path):
    build("mixtral").save_pretrained(tmp_path / "dense")
    main(["quantize", str(tmp_path / "dense"), str(tmp_path / "fp8"), "--format", "native"])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fp8")
    assert_same_model(pickle.loads(pickle.dumps(model)), model)
    float8.dequantize_(model)
    model.save_pretrained(tmp_path / "again")
    assert_equal(logits(load_cleanly(type(model).from_pretrained, tmp_path / "again")), logits(model))


@pytest.mark.parametrize("change", [{"intermediate_size": 80}, {"vocab_size": 90}], ids=["fp8", "dense"])
def test_a_wrong_shape_raises(tmp_path, change):
    model = build("llama")
    model.save_pretrained(tmp_path / "dense")
    float8.quantize_(model)
    model.save_pretrained(tmp_path / "fp8")
    message = "ignore_mismatched_sizes" + ("" if has_transformers("5.23") else " needs transformers 5.23")
    for loader, folder, options in (
        (type(model).from_pretrained, "dense", {"quantization_config": Float8Config()}),
        (type(model).from_pretrained, "fp8", {}),
        (float8.from_pretrained, "fp8", {}),
    ):
        with pytest.raises(RuntimeError, match=message):
            loader(tmp_path / folder, **options, **change)


@pytest.mark.skipif(not has_transformers("5.23"), reason="ignore_mismatched_sizes needs transformers 5.23")
def test_ignore_mismatched_sizes(tmp_path):
    float8.quantize_(model := build("llama"))
    model.save_pretrained(tmp_path)
    loaded = float8.from_pretrained(tmp_path, vocab_size=120, ignore_mismatched_sizes=True)
    assert logits(loaded).shape == (1, 7, 120) and fp8_weights(loaded).keys() == fp8_weights(model).keys()


def test_too_old_a_transformers_is_refused_only_where_it_is_needed(tmp_path, monkeypatch):
    assert f'"transformers>={OLDEST_TRANSFORMERS}"' in (ROOT / "pyproject.toml").read_text()
    model = build("llama")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.16.1")
    monkeypatch.delitem(sys.modules, "float8.integrations.transformers")
    float8.quantize_(model)
    float8.save(model, tmp_path)
    for use in (lambda: float8.Float8Config, lambda: float8.from_pretrained(tmp_path)):
        with pytest.raises(ImportError, match=r"needs transformers 5\.17 or later for this, not 5\.16\.1"):
            use()
    with pytest.raises(RuntimeError, match=r"Save it with float8\.save"):
        model.save_pretrained(tmp_path / "pretrained")


def test_the_private_attributes_that_are_used_exist():
    model = build("llama")
    assert all(
        hasattr(model, name)
        for name in (internals.INITIALIZE, internals.IGNORED_KEYS, internals.OPTIONAL_KEYS, internals.HAS_ADAPTER)
    )
    assert getattr(model.lm_head.weight, internals.IS_INITIALIZED, None) or getattr(model, internals.IS_INITIALIZED)
    assert getattr(transformers.AutoModelForCausalLM, internals.MODEL_CLASSES)[type(model.config)] is type(model)


def test_a_loaded_model_saves_again(tmp_path):
    model = build("mixtral")
    scales = {weight.name: 0.01 for weight in float8.quantize_(copy.deepcopy(model)).weights}
    float8.quantize_(model, Recipe("tensor", "static"), input_scales=scales)
    model.generation_config.max_new_tokens = 3
    loaded = model
    for index, loader in enumerate([float8.from_pretrained, type(model).from_pretrained, float8.from_pretrained]):
        loaded.save_pretrained(tmp_path / str(index))
        assert_same_model(loaded := loader(tmp_path / str(index)), model)
    assert loaded.generate(torch.tensor([[5, 6]]), min_new_tokens=3).shape == (1, 5)
    assert_same_storage(float8.load(tmp_path / "0")[name := next(iter(fp8_weights(model)))], model.get_parameter(name))


@pytest.mark.parametrize("name", ["vit", "whisper"])
def test_convolutions(tmp_path, name):
    model = build(name)
    model.save_pretrained(tmp_path / "dense")
    loaded = type(model).from_pretrained(tmp_path / "dense", quantization_config=Float8Config(convolutions=True))
    float8.quantize_(model, convolutions=True)
    assert any(w.ndim > 2 for w in fp8_weights(loaded).values())
    loaded.save_pretrained(tmp_path / "fp8")
    for each in (loaded, type(model).from_pretrained(tmp_path / "fp8"), float8.from_pretrained(tmp_path / "fp8")):
        assert_same_model(each, model)


def test_tied_fp8_embeddings(tmp_path):
    model = build("tied_llama")
    model.save_pretrained(tmp_path / "dense")
    config = Float8Config(filter_fn=lambda module, name: True)
    loaded = type(model).from_pretrained(tmp_path / "dense", quantization_config=config)
    float8.quantize_(model, filter_fn=config.filter_fn)
    assert "lm_head.weight" in fp8_weights(loaded)
    assert_same_model(pickle.loads(pickle.dumps(loaded)), model)
    loaded.save_pretrained(tmp_path / "fp8")
    for loader in (type(model).from_pretrained, float8.from_pretrained):
        assert_same_model(loader(tmp_path / "fp8"), model)
    only_head = Float8Config(filter_fn=lambda module, name: name == "lm_head")
    assert not fp8_weights(type(model).from_pretrained(tmp_path / "dense", quantization_config=only_head))


@pytest.mark.parametrize("name", ["llama", "mixtral"])
@pytest.mark.parametrize(
    ("format", "granularity"), [("compressed-tensors", "row"), ("fp8", "block"), ("comfy", "tensor")]
)
def test_other_formats(tmp_path, name, format, granularity):
    model = build(name)
    model.save_pretrained(tmp_path / "dense")
    options = ["--granularity", granularity, "--format", "native"]
    main(["quantize", str(tmp_path / "dense"), str(tmp_path / "native"), *options])
    main(["convert", str(tmp_path / "native"), str(tmp_path / "other"), "--format", format, "--reader", "float8"])
    loaded, native = (
        load_cleanly(float8.from_pretrained, tmp_path / each, activations="none") for each in ("other", "native")
    )
    assert_same_model(loaded, native)
    assert len(fp8_weights(loaded)) == (7 if name == "llama" else 6)
    assert relative_error(logits(loaded), logits(model)) < 0.1


def test_from_pretrained_takes_transformers_options(tmp_path):
    model = build("bert")
    model.save_pretrained(tmp_path / "dense")
    assert not fp8_weights(float8.from_pretrained(tmp_path / "dense"))
    float8.from_pretrained(tmp_path / "dense", quantization_config=Float8Config()).save_pretrained(tmp_path / "fp8")
    options = {"dtype": torch.float16, "num_labels": 5, "attn_implementation": "eager"}
    auto = transformers.AutoModelForSequenceClassification
    for loaded in (
        float8.from_pretrained(tmp_path / "fp8", model_class=auto, **options),
        auto.from_pretrained(tmp_path / "fp8", **options),
    ):
        assert {w.dtype for w in fp8_weights(loaded).values()} == {torch.float16}
        assert logits(loaded).shape == (1, 5) and loaded.config._attn_implementation == "eager"
        assert logits(loaded.float()).dtype == torch.float32


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_with_transformers_spelling_of_inf(tmp_path, encoding, capsys):
    config = transformers.Mamba2Config(hidden_size=32, num_heads=4, head_dim=16, n_groups=1, num_hidden_layers=1, vocab_size=100, chunk_size=8)  # fmt: skip
    (model := transformers.Mamba2ForCausalLM(config).eval()).save_pretrained(tmp_path / "dense")
    assert "__float__" in (tmp_path / "dense" / "config.json").read_text()
    for file in (tmp_path / "dense").glob("*.json"):
        file.write_text(file.read_text(), encoding=encoding)
    main(["quantize", str(tmp_path / "dense"), str(tmp_path / "fp8")])
    assert "chooses them in Mamba2ForCausalLM" in capsys.readouterr().out
    assert_equal(logits(float8.from_pretrained(tmp_path / "dense")), logits(model))
    float8.quantize_(model)
    assert_same_model(float8.from_pretrained(tmp_path / "fp8"), model)


def test_a_process_that_has_not_registered_the_quantizer_is_told_what_to_do(tmp_path):
    float8.quantize_(model := build("llama"))
    model.save_pretrained(tmp_path)
    printed = run_python(
        f"""
        import sys, float8
        print([name for name in ("transformers", "diffusers", "accelerate", "torch.distributed.tensor") if name in sys.modules])
        from transformers import AutoModelForCausalLM
        try:
            AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
        except ValueError as error:
            print(error)
        from float8 import Float8Config
        print(type(AutoModelForCausalLM.from_pretrained({str(tmp_path)!r}).model.layers[0].mlp.up_proj.weight).__name__)
        """
    )
    imported, error, kind = printed.splitlines()
    assert (imported, kind) == ("[]", "Float8Tensor") and "float8.from_pretrained" in error


def test_save_pretrained_points_to_save_if_only_a_part_was_quantized(tmp_path):
    model = build("llama")
    float8.quantize_(model.model.layers)
    with pytest.raises(RuntimeError, match=r"Save it with float8\.save"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("undo", [float8.dequantize_, lambda model: model.dequantize()])
def test_a_dequantized_model_saves_as_a_dense_one(tmp_path, undo):
    float8.quantize_(model := build("mixtral"))
    model.save_pretrained(tmp_path)
    undo(model)
    assert not hasattr(model, "hf_quantizer")
    model.save_pretrained(tmp_path)
    assert "float8" not in (tmp_path / "config.json").read_text()
    assert any(".w1." in key for key in safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert_equal(logits(load_cleanly(type(model).from_pretrained, tmp_path)), logits(model))


def test_adapters_are_saved_and_loaded_beside_an_fp8_base(tmp_path):
    import peft

    float8.quantize_(model := build("llama"))
    model.save_pretrained(tmp_path / "base")
    model = type(model).from_pretrained(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    assert not (tmp_path / "adapter" / "model.safetensors").exists()
    assert_same_model(type(model).from_pretrained(tmp_path / "adapter"), model)


def test_trainer_resumes_with_the_fp8_weights_intact(tmp_path):
    float8.quantize_(model := build("llama"))
    model.base_model.requires_grad_(False)
    original = copy.deepcopy(model)
    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, save_steps=1, report_to=[], use_cpu=True)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[dict.fromkeys(["input_ids", "labels"], torch.arange(3, 9))]
    )
    trainer.train()
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_same_model(float8.from_pretrained(tmp_path / "checkpoint-2"), model.eval())
    assert not torch.equal(model.lm_head.weight, original.lm_head.weight)
    for name, w in fp8_weights(model).items():
        assert_same_storage(w, original.get_parameter(name))


def test_save_pretrained_does_not_bake_in_set_loras(tmp_path):
    float8.quantize_(model := build("llama"))
    model.save_pretrained(tmp_path)
    saved, layer = {path: path.read_bytes() for path in tmp_path.iterdir()}, "model.layers.0.mlp.up_proj"
    rows, columns = model.get_submodule(layer).weight.shape
    lora = {f"{layer}.lora_A.weight": torch.randn(2, columns), f"{layer}.lora_B.weight": torch.randn(rows, 2)}
    float8.set_loras(model, [(lora, 1.0)])
    with pytest.raises(ValueError, match=r"has LoRAs set.*before save_pretrained"):
        model.save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == saved


def test_save_pretrained_in_shards(tmp_path):
    float8.quantize_(model := build("mixtral"))
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    for loader in (type(model).from_pretrained, float8.from_pretrained):
        assert_same_model(loader(tmp_path), model)


def test_save_guards_the_native_format_and_no_other(tmp_path):
    float8.quantize_(model := build("llama"))
    float8.save(model, tmp_path / "native")
    model.save_pretrained(tmp_path / "pretrained")
    float8.save(model, tmp_path / "other", "compressed-tensors")
    for name, is_guarded in (("native", True), ("other", False)):
        assert ("fusion_config" in (tmp_path / name / "config.json").read_text()) == is_guarded


def test_save_pretrained_after_load_(tmp_path):
    float8.quantize_(model := build("llama"))
    float8.save(model, tmp_path / "first")
    float8.load_(loaded := build("llama"), tmp_path / "first")
    loaded.save_pretrained(tmp_path / "second")
    assert_same_model(float8.from_pretrained(tmp_path / "second"), model)


def test_bad_input(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match=r"must be a float8\.Recipe"):
        Float8Config("row")
    with pytest.raises(ValueError, match="needs input scales"):
        Float8Config(Recipe(activations="static"))

    model = build("llama")
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = math.nan
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [logging.StreamHandler(log := io.StringIO())])
    with pytest.raises(RuntimeError, match="look at the `CONVERSION` entries"):
        type(model).from_pretrained(tmp_path, quantization_config=Float8Config())
    assert "holds NaN or inf" in log.getvalue() and "destined for model.layers.0.mlp.up_proj.weight" in log.getvalue()

    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": ["pipeline"]}))
    with pytest.raises(ValueError, match="transformers has no model 'pipeline'"):
        float8.from_pretrained(tmp_path)
    config.unlink()
    with pytest.raises(ValueError, match=r"no config\.json"):
        float8.from_pretrained(tmp_path)


@pytest.mark.hub
def test_a_real_model_from_the_hub(tmp_path):
    name = "distilbert/distilgpt2"
    dense = transformers.AutoModelForCausalLM.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, quantization_config=Float8Config())
    assert len(fp8_weights(model)) == 24
    assert torch.kl_div(logits(model).log_softmax(-1), logits(dense).softmax(-1)).sum(-1).mean() < 0.05
    model.save_pretrained(tmp_path)
    assert_same_model(float8.from_pretrained(tmp_path), model)
