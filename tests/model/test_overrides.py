"""Choosing layers: globs, filters, and what counts as an expert."""

import copy

import pytest
import torch
from architectures import build, logits, transformers
from support import assert_equal, assert_same_storage
from torch import nn

import float8
from float8 import Float8Tensor, Recipe

BLOCK, TENSOR = Recipe("block"), Recipe("tensor")
MIX = {"*.layers.0.*": None, "lm_head": TENSOR, "*.experts": BLOCK, "*.layers.1.*": Recipe((1, 32))}


def granularities(model):
    weights = model.named_parameters(remove_duplicate=False)
    return {name: w.recipe.granularity for name, w in weights if isinstance(w, Float8Tensor)}


def test_the_first_match_counts_and_a_block_keeps_its_router():
    model = build("mixtral", num_hidden_layers=3)
    report = float8.quantize_(model, overrides=MIX)
    assert granularities(model) == {
        "lm_head.weight": "tensor",
        **{f"model.layers.{i}.mlp.experts.{name}_proj": "block" for i in (1, 2) for name in ("gate_up", "down")},
        **{f"model.layers.1.self_attn.{name}_proj.weight": (1, 32) for name in "qkvo"},
        **{f"model.layers.2.self_attn.{name}_proj.weight": "row" for name in "qkvo"},
    }
    assert report.weights[1].skipped == "excluded by '*.layers.0.*'"
    assert float8.quantize_(model, overrides=MIX).bytes_after == report.bytes_after


@pytest.mark.parametrize(
    ("overrides", "tied", "mlp"),
    [
        ({"model.layers.0": BLOCK}, None, "block"),
        ({"*": BLOCK}, None, "block"),
        ({"lm_head": TENSOR, "*.mlp": None}, "tensor", None),
        ({"*embed*": TENSOR, "*.up_proj.weight": BLOCK}, "tensor", "block"),
        ({"*.embed_tokens": None, "lm_head": TENSOR}, None, "row"),
    ],
)
def test_globs_reach_into_modules_and_a_tie_goes_as_a_whole(overrides, tied, mlp):
    model = build("tied_llama")
    float8.quantize_(torch.compile(model), overrides=overrides)
    found = granularities(model)
    assert (found.get("lm_head.weight"), found.get("model.layers.0.mlp.up_proj.weight")) == (tied, mlp)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(("name", "overrides"), [("mixtral", MIX), ("tied_llama", {"lm_head": TENSOR})])
def test_float8config_takes_them_too(name, overrides, tmp_path):
    expected = build(name, num_hidden_layers=2)
    expected.save_pretrained(tmp_path / "dense")
    float8.quantize_(expected, overrides=overrides)
    config = float8.Float8Config(overrides=overrides)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense", quantization_config=config)
    model.save_pretrained(tmp_path / "fp8")
    for each in (model, float8.from_pretrained(tmp_path / "fp8")):
        assert granularities(each) == granularities(expected)
        assert_equal(logits(each), logits(expected))
    with pytest.raises(ValueError, match="matches no weight"):
        type(model).from_pretrained(tmp_path / "dense", quantization_config=float8.Float8Config(overrides={"x": None}))
    with pytest.raises(ValueError, match="needs input scales"):
        float8.Float8Config(overrides={"lm_head": Recipe(activations="static")})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"overrides": {"q_proj": None}}, r"'q_proj' in overrides matches no weight. Names are whole, as in 'model\."),
        ({"overrides": {"lm_head.*": BLOCK}}, "takes no weight"),
        ({"overrides": {"lm_head": "block"}}, "to a float8.Recipe or None"),
        ({"overrides": ["lm_head"]}, "must be a dict"),
        ({"overrides": {"*.q_proj": Recipe(activations="static")}}, r"input_scales for [\w.]+q_proj\.weight$"),
        ({"filter_fn": lambda module, name: BLOCK}, "filter_fn returned a Recipe.*overrides="),
    ],
)
def test_bad_choices_change_nothing(arguments, message):
    model = build("llama")
    with pytest.raises((TypeError, ValueError), match=message):
        float8.quantize_(model, **arguments)
    assert not granularities(model)


def holder(class_name="Holder", **contents):
    module = type(class_name, (nn.Module,), {})()
    for name, value in contents.items():
        setattr(module, name, nn.Parameter(torch.randn(value)) if isinstance(value, tuple) else value)
    return module


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: holder(w1=(4, 96, 64), w2=(4, 64, 96)), {"w1", "w2"}),
        (lambda: holder(bank=holder(weight=(4, 96, 64)), switch=nn.Linear(64, 4)), {"bank.weight"}),
        (lambda: holder(weight=(4, 96, 64), num_experts=4), {"weight"}),
        (lambda: holder("TinyMoeModel", positions=(4, 96, 64), token=(1, 1, 64)), set()),
        (lambda: holder("MoeMLP", gate=nn.Linear(64, 96), up=nn.Linear(64, 96)), {"gate.weight", "up.weight"}),
        (
            lambda: holder(gate=nn.Linear(64, 2), mlps=nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 64)])),
            {"mlps.0.weight", "mlps.1.weight"},
        ),
    ],
)
def test_experts_and_routers_are_told_by_their_structure(make, expected):
    float8.quantize_(model := make())
    assert set(granularities(model)) == expected


@pytest.mark.parametrize("choice", [{"filter_fn": lambda module, name: True}, {"overrides": {"grouped": Recipe()}}])
def test_a_stack_that_the_user_picks_is_taken(choice):
    model = holder(grouped=holder(weight=(4, 96, 64), bias=(4, 2, 96), token=(1, 8, 64)))
    expected = float8.quantize(model.grouped.weight)
    float8.quantize_(model, **choice)
    assert set(granularities(model)) == {"grouped.weight"}
    assert_same_storage(model.grouped.weight, expected)


@pytest.mark.parametrize("quantizes_first", [True, False])
def test_a_copy_that_peft_trains_in_full_is_dense(quantizes_first):
    peft = pytest.importorskip("peft")
    model, config = build("llama"), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["down_proj"])
    mlp = model.model.layers[0].mlp
    if quantizes_first:
        float8.quantize_(model)
    start = mlp.down_proj.weight.detach() + 0
    model = peft.get_peft_model(model, config)
    model.add_adapter("inactive", copy.deepcopy(config))
    float8.quantize_(model)

    assert isinstance(mlp.down_proj.original_module.weight, Float8Tensor)
    for trained in mlp.down_proj.modules_to_save.values():
        assert type(trained.weight) is nn.Parameter
        assert_equal(trained.weight.detach(), start)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
    ids = torch.arange(3, 15)[None]
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    assert (mlp.down_proj.modules_to_save["default"].weight != start).all()
