"""Task heads and poolers stay dense, and the body does not."""

import pytest
import torch
from architectures import transformers
from torch import nn

import float8
from float8 import Float8Tensor, Recipe
from float8.model.heads import is_named_like_a_head


def fp8_names(model):
    return {name for name, parameter in model.named_parameters() if isinstance(parameter, Float8Tensor)}


def on_meta(class_name):
    cls = getattr(transformers, class_name)
    with torch.device("meta"):
        return cls(cls.config_class(num_hidden_layers=2))


@pytest.mark.parametrize(
    ("class_name", "body"),
    [
        ("RobertaForSequenceClassification", "roberta.encoder."),
        ("RobertaForMaskedLM", "roberta.encoder."),
        ("BertForPreTraining", "bert.encoder."),
        ("BertModel", "encoder."),
        ("DistilBertForSequenceClassification", "distilbert."),
        ("DebertaV2ForSequenceClassification", "deberta."),
        ("BartForSequenceClassification", "model."),
        ("T5ForSequenceClassification", "transformer."),
        ("GPT2DoubleHeadsModel", "transformer."),
        ("YolosForObjectDetection", "vit.encoder."),
        ("ViTMAEForPreTraining", ("vit.", "decoder.")),
    ],
)
@pytest.mark.parametrize("wrapper", [None, "classifier", "0"])
def test_only_the_body_is_quantized(class_name, body, wrapper):
    model = on_meta(class_name)
    float8.quantize_(nn.ModuleDict({wrapper: model}) if wrapper else model)
    linears = [name for name, each in model.named_modules() if type(each).__name__ in ("Linear", "Conv1D")]
    assert fp8_names(model) == {f"{name}.weight" for name in linears if name.startswith(body)} != set()
    assert all(
        each.requires_grad
        for name, each in model.named_parameters()
        if not name.startswith(body) and "embeddings" not in name
    )


def test_heads_of_any_model():
    def mlp():
        return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))

    block = nn.ModuleDict({"q_head": nn.Linear(64, 64), "output": nn.Linear(64, 64)})
    net = nn.ModuleDict({"blocks": nn.ModuleList([block]), "pooler": mlp(), "heads": nn.ModuleList([mlp(), mlp()])})
    model = nn.ModuleDict(
        {"net": net, "value_head": mlp(), "tasks": nn.ModuleList([nn.ModuleDict({"classifier": mlp()})])}
    )
    report = float8.quantize_(model)
    assert fp8_names(model) == {"net.blocks.0.q_head.weight", "net.blocks.0.output.weight"}
    assert {weight.skipped for weight in report.weights} == {None, "pooler", "output head"}


@pytest.mark.parametrize(("glob", "layers"), [("classifier", {"dense", "out_proj"}), ("classifier.dense", {"dense"})])
def test_a_head_is_taken_when_it_is_named(glob, layers):
    model = on_meta("RobertaForSequenceClassification")
    float8.quantize_(model, overrides={glob: Recipe(), "*": Recipe("block")})
    assert fp8_names(model.classifier) == {f"{layer}.weight" for layer in layers}


def test_a_checkpoint_without_a_model_goes_by_the_same_names():
    heads = ["classifier.dense", "bert.pooler.dense", "cls.predictions.transform.dense", "model.lm_head", "output"]
    others = ["encoder.layer.0.output.dense", "blocks.0.attn.q_head", "blocks.0.proj_out"]
    assert [name for name in heads + others if is_named_like_a_head(name.split("."))] == heads
