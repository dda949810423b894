"""`float8.AdamW` under transformers' Trainer and under accelerate, both of which resume to the same bytes."""

import pytest
import torch
from architectures import build, transformers
from support import assert_equal, assert_same_storage, codes, weight
from torch import nn

import float8
from float8 import Float8Config, Float8Tensor, Recipe  # noqa: F401  # the config registers itself with transformers
from float8.cli import main

accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")


def assert_same_weights(actual, expected):
    for one, other in zip(actual.state_dict().values(), expected.state_dict().values(), strict=True):
        (assert_same_storage if isinstance(other, Float8Tensor) else assert_equal)(one, other)


def trainer(name, method, folder, granularity="row", checkpoint=None):
    torch.manual_seed(0)
    model = build(name)
    float8.quantize_(model, Recipe(granularity))
    if checkpoint:
        float8.load_(model, checkpoint)
    if method == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    else:
        model.requires_grad_(True)
    float8.set_gradients(model, "fp8")
    options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options |= {"learning_rate": 0.01, "warmup_steps": 1, "report_to": [], "use_cpu": True, "disable_tqdm": True}
    data = [dict.fromkeys(["input_ids", "labels"], torch.arange(3, 9) + start) for start in range(16)]
    arguments = transformers.TrainingArguments(folder, **options)
    optimizer = float8.AdamW(model.parameters(), lr=arguments.learning_rate)
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, optimizers=(optimizer, None))


@pytest.mark.parametrize(
    ("name", "method"), [("llama", "full"), ("llama", "lora"), ("gpt2", "full"), ("mixtral", "full")]
)
def test_trainer_trains_and_resumes(tmp_path, name, method):
    unbroken = trainer(name, method, tmp_path / "unbroken")
    fp8 = [each for each in unbroken.model.parameters() if isinstance(each, Float8Tensor)]
    loss, before = unbroken.evaluate()["eval_loss"], [codes(each.detach()).clone() for each in fp8]
    unbroken.train()
    assert unbroken.evaluate()["eval_loss"] < loss
    assert {torch.equal(codes(w.detach()), old) for w, old in zip(fp8, before, strict=True)} == {method == "lora"}

    resumed = trainer(name, method, tmp_path / "resumed")
    resumed.train(resume_from_checkpoint=str(tmp_path / "unbroken/checkpoint-2"))
    assert_same_weights(resumed.model, unbroken.model)
    if method == "full":
        assert_same_weights(float8.from_pretrained(tmp_path / "resumed/checkpoint-4"), unbroken.model)


def test_trainer_resumes_with_other_blocks_only_once_load_has_read_the_recipe(tmp_path):
    unbroken, checkpoint = trainer("llama", "full", tmp_path / "a", (32, 32)), str(tmp_path / "a/checkpoint-2")
    unbroken.train()
    with pytest.raises(ValueError, match="does not say whether its blocks are 33"):
        trainer("llama", "full", tmp_path / "b", (33, 33)).train(resume_from_checkpoint=checkpoint)
    resumed = trainer("llama", "full", tmp_path / "b", (33, 33), checkpoint)
    resumed.train(resume_from_checkpoint=checkpoint)
    assert_same_weights(resumed.model, unbroken.model)


def test_weights_that_transformers_splits_from_a_fused_one_train_apart(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    transformers.NomicBertModel(transformers.NomicBertConfig(vocab_size=100, **sizes)).save_pretrained(tmp_path / "a")
    assert main(["quantize", str(tmp_path / "a"), str(tmp_path / "b"), "--granularity=tensor", "--format=native"]) == 0
    attention = transformers.AutoModel.from_pretrained(tmp_path / "b").layers[0].self_attn
    query, key = attention.q_proj.weight.requires_grad_(True), attention.k_proj.weight
    before, query.grad = key.clone(), torch.ones(64, 64)
    float8.AdamW([query], lr=1.0).step()
    assert_same_storage(key, before)


def prepared():
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64))
    float8.quantize_(model)
    model.requires_grad_(True)
    accelerator, optimizer = accelerate.Accelerator(cpu=True), float8.AdamW(model.parameters(), lr=0.01)
    return accelerator, *accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))


def train(inputs, accelerator, model, optimizer, scheduler):
    for x in inputs:
        accelerator.backward((model(x) - x).square().mean())
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def test_accelerate_saves_and_loads_the_state(tmp_path):
    unbroken, resumed, inputs = prepared(), prepared(), torch.randn(4, 8, 64)
    train(inputs[:2], *unbroken)
    with pytest.raises(RuntimeError, match="save_state safe_serialization=False"):
        unbroken[0].save_state(tmp_path)
    unbroken[0].save_state(tmp_path, safe_serialization=False)
    resumed[0].load_state(tmp_path)
    for run in (unbroken, resumed):
        train(inputs[2:], *run)
    assert_same_weights(resumed[1], unbroken[1])


def test_load_state_dict_takes_data_and_scales_only_as_the_weight_stores_them():
    layer, source = nn.Linear(16, 8, bias=False), weight(8, 16, activations="static")
    float8.quantize_(layer, Recipe(activations="static"), input_scales={"weight": 1.0})
    parts = {"weight": source.qdata, "weight_scale": source.scale, "weight_input_scale": source.input_scale}
    before = layer.weight.detach().clone()
    for scale, message in ((source.scale[:1], "without its scales"), (-source.scale, "negative")):
        with pytest.raises((RuntimeError, ValueError), match=message):
            layer.load_state_dict(parts | {"weight_scale": scale}, strict=False)
    assert_same_storage(layer.weight.detach(), before)
    layer.load_state_dict(parts)
    assert_same_storage(layer.weight.detach(), source)
    assert layer.weight.input_scale == source.input_scale


def layer_with_blocks(shape, granularity):
    layer = nn.Linear(shape[1], shape[0], bias=False)
    float8.quantize_(layer, Recipe(granularity))
    return layer


def bare_parts(layer):
    return {"weight": layer.weight.qdata, "weight_scale": layer.weight.scale}


@pytest.mark.parametrize(
    ("shape", "stored", "own"),
    [((192, 256), (96, 128), "block"), ((256, 160), (128, 96), "block"), ((192, 192), "block", (96, 96))],
)
def test_bare_scales_that_fit_other_blocks_too_load_only_once_the_file_has_given_its_recipe(
    tmp_path, shape, stored, own
):
    source, layer = layer_with_blocks(shape, stored), layer_with_blocks(shape, own)
    before = layer.weight.detach().clone()
    assert source.weight.scale.shape == before.scale.shape
    with pytest.raises(ValueError, match=r"weight_scale does not say whether its blocks.*float8\.load_"):
        layer.load_state_dict(bare_parts(source), strict=False)
    assert_same_storage(layer.weight.detach(), before)

    float8.save(source, tmp_path / "layer.safetensors")
    float8.load_(layer, tmp_path / "layer.safetensors")
    layer.load_state_dict(bare_parts(source))
    assert_equal(layer.weight.dequantize(), source.weight.dequantize())


@pytest.mark.parametrize(("shape", "granularity"), [((256, 576), "block"), ((64, 128), "block"), ((48, 96), (1, 32))])
def test_bare_scales_that_fit_only_the_usual_blocks_load(shape, granularity):
    source, layer = layer_with_blocks(shape, granularity), layer_with_blocks(shape, granularity)
    layer.load_state_dict(bare_parts(source))
    assert_same_storage(layer.weight.detach(), source.weight.detach())
