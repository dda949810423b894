"""`load_`, and torch's own `load_state_dict`."""

import copy
import math

import pytest
import stored_cases
import torch
from checkpoint_support import FOREIGN, assert_same_state, edit_tensors, mlp, on_meta, tiny
from expecttest import assert_expected_inline
from support import assert_equal
from torch import nn

import float8
from float8 import Float8Tensor, Recipe


def quantized_mlp(recipe=Recipe(), **options):  # noqa: B008
    float8.quantize_(model := mlp(**options), recipe)
    return model


@pytest.fixture
def saved(tmp_path):
    float8.save(model := quantized_mlp(), tmp_path)
    return model


@pytest.mark.parametrize("start", ["meta", "dense", "other recipe", "quantized on meta", "inference"])
def test_any_model_takes_the_checkpoints_storage(start, saved, device, tmp_path):
    with torch.inference_mode(start == "inference"):
        model = mlp(device="meta" if "meta" in start else device)
    if start in ("other recipe", "quantized on meta"):
        float8.quantize_(model, Recipe("tensor", "dynamic"))
    float8.load_(model, tmp_path, device=device if "meta" in start else None)
    assert_same_state(model.state_dict(), saved.state_dict())
    assert {p.device.type for p in model.parameters()} == {device}
    assert [p.requires_grad for p in model.parameters()] == [False, True, False]


def test_references_to_parameters_stay_good(saved, tmp_path):
    held = list((model := mlp()).parameters())
    float8.load_(model, tmp_path)
    assert all(old is new for old, new in zip(held, model.parameters(), strict=True))


def test_weights_that_train_go_on_training_under_the_same_optimizer(saved, device, tmp_path):
    model = quantized_mlp(device=device).requires_grad_(True)
    optimizer, x = float8.AdamW(model.parameters(), lr=0.1), torch.randn(4, model[0].in_features).to(model[0].bias)
    earlier = model(x)  # Its graph refers to the parameters, as DDP and compiled code do.
    float8.load_(model, tmp_path)
    assert_same_state(model.state_dict(), saved.state_dict())
    (model(x) - earlier.detach() - 1).square().sum().backward()
    optimizer.step()
    assert not torch.equal(model[0].weight.detach().dequantize().cpu(), saved[0].weight.dequantize())


def test_weights_that_train_still_do_with_the_checkpoints_recipe(saved, tmp_path):
    float8.load_(model := quantized_mlp(Recipe("tensor")).requires_grad_(True), tmp_path)
    assert_same_state(model.state_dict(), saved.state_dict())
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_dense_checkpoint_is_quantized_for_a_quantized_model(tmp_path):
    float8.save(dense := mlp(), tmp_path)
    float8.load_(model := quantized_mlp(Recipe((8, 16)), device="meta"), tmp_path)
    float8.quantize_(dense, Recipe((8, 16)))
    assert_same_state(model.state_dict(), dense.state_dict())


def test_a_dense_checkpoint_takes_every_layout_of_the_model(tmp_path):
    float8.save(dense := stored_cases.build("layouts")[0], tmp_path)
    float8.load_(model := stored_cases.quantized("layouts"), tmp_path)
    (wanted := stored_cases.quantized("layouts")).load_state_dict(dense.state_dict())
    assert_same_state(model.state_dict(), wanted.state_dict())


@pytest.mark.parametrize(
    ("device", "dtype", "result"),
    [
        ("meta", torch.float32, torch.bfloat16),
        ("meta", torch.float16, torch.float16),
        ("cpu", torch.float32, torch.float32),
    ],
)
def test_dtypes(device, dtype, result, saved, tmp_path):
    float8.load_(model := mlp(dtype=dtype, device=device), tmp_path)
    assert_same_state(model.state_dict(), saved.to(result).state_dict())


def test_ties_are_the_models(tmp_path):
    float8.save(stored_cases.quantized("layouts"), tmp_path)
    with torch.device("meta"):
        model, _ = stored_cases.build("layouts")
        model["tied_to_dense"].weight = nn.Parameter(torch.empty(8, 48))
    float8.load_(model, tmp_path)
    assert model["tied_to_capped"].weight is model["capped"].weight
    assert_equal(model["tied_to_dense"].weight, model["dense"].weight)
    assert model["tied_to_dense"].weight.data_ptr() != model["dense"].weight.data_ptr()


def test_tied_weights_need_one_value(tmp_path):
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    for state in ({"1.weight": torch.ones(4, 4)}, {"0.weight": torch.eye(4), "1.weight": torch.eye(4)}):
        float8.save(state, tmp_path)
        float8.load_(model, tmp_path)
        assert_equal(model[0].weight.detach(), state["1.weight"])
    float8.save({"0.weight": torch.eye(4), "1.weight": torch.ones(4, 4)}, tmp_path)
    with pytest.raises(ValueError, match=r"1\.weight: the model ties it to 0\.weight"):
        float8.load_(model, tmp_path)


def test_prefixes(tmp_path):
    first, second = quantized_mlp(), quantized_mlp()
    float8.save(nn.ModuleDict({"unet": first, "vae": nn.Linear(2, 2)}), tmp_path)
    float8.load_(model := mlp(), tmp_path)
    assert_same_state(model.state_dict(), first.state_dict())
    float8.save(nn.ModuleDict({"unet": first, "ema": second}), tmp_path)
    with pytest.raises(ValueError, match=r"several prefixes; pass one: ema\., unet\."):
        float8.load_(model, tmp_path)
    for prefix in ("ema.", "ema"):
        float8.load_(model := mlp(), tmp_path, prefix=prefix)
        assert_same_state(model.state_dict(), second.state_dict())


def test_a_model_with_a_head_takes_its_base_models_checkpoint(tmp_path):
    float8.quantize_(original := tiny("llama", tie_word_embeddings=True))
    float8.save(original.model, tmp_path)
    float8.load_(model := on_meta(tmp_path), tmp_path)
    assert_same_state(model.state_dict(), original.state_dict())


def test_a_base_models_checkpoint_needs_none_of_the_conversions_that_old_transformers_lacks(saved, tmp_path):
    model = nn.ModuleDict({"body": mlp()})
    model.base_model_prefix = "body"
    float8.load_(model, tmp_path)
    assert_same_state(model.body.state_dict(), saved.state_dict())


def test_a_bad_checkpoint_changes_nothing(saved, tmp_path):
    messages, before = [], copy.deepcopy((model := mlp()).state_dict())
    for changes in (
        {"0.bias": None},
        {"extra": torch.ones(1)},
        {"0.bias": torch.ones(3)},
        {"0.bias": torch.ones(80, dtype=torch.int8)},
        {"2.weight_scale": lambda scale: scale * math.nan},
    ):
        float8.save(saved, tmp_path)
        with pytest.raises(ValueError) as caught:
            float8.load_(model, edit_tensors(tmp_path, changes))
        messages.append(str(caught.value).replace(str(tmp_path), "folder").replace("\\", "/"))
        assert_same_state(model.state_dict(), before)
    assert_expected_inline(
        "\n".join(messages),
        """\
folder: it lacks 0.bias
folder: the model has no place for extra
folder/model.safetensors: 0.bias: it has shape [3], but the model's has [80]
folder/model.safetensors: 0.bias: it holds torch.int8 data, but the model's is torch.bfloat16
folder/model.safetensors: 2.weight: its scale holds nan, and must be positive and finite""",
    )


def test_without_strict_only_meta_tensors_must_be_there(saved, tmp_path):
    edit_tensors(tmp_path, {"0.bias": None, "extra": torch.ones(1)})
    bias = (model := mlp())[0].bias.detach().clone()
    float8.load_(model, tmp_path, strict=False)
    assert_same_state(model.state_dict(), saved.state_dict() | {"0.bias": bias})
    with pytest.raises(ValueError, match=r"lacks 0\.bias"):
        float8.load_(mlp(device="meta"), tmp_path, strict=False)


def test_rotary_frequencies_are_computed_again(tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
    float8.quantize_(original := tiny("llama", rope_parameters=rope))
    float8.save(original, tmp_path)
    model, random_state = on_meta(tmp_path), torch.get_rng_state()
    float8.load_(model, tmp_path)
    assert_same_state(dict(model.named_buffers()), dict(original.named_buffers()))
    assert_equal(model(torch.arange(9)[None]).logits, original(torch.arange(9)[None]).logits)
    assert torch.equal(torch.get_rng_state(), random_state)


class WithTable(nn.Linear):
    def __init__(self, fill):
        super().__init__(4, 4)
        self.fill, self.norm = fill, nn.BatchNorm1d(4)
        self.register_buffer("table", torch.arange(4.0), persistent=False)

    def reset_parameters(self):
        super().reset_parameters()
        if hasattr(self, "table"):
            self.fill(self.table)


@pytest.mark.parametrize("fill", [lambda table: None, lambda table: table[:2].zero_(), lambda table: table.normal_()])
def test_a_buffer_that_cannot_be_computed_is_never_left_as_garbage(fill, tmp_path):
    float8.save(original := WithTable(fill), tmp_path)
    with torch.device("meta"):
        model = WithTable(fill)
    with pytest.raises(ValueError, match="table would stay on the meta device"):
        float8.load_(model, tmp_path)
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    model.fill = lambda table: table.copy_(torch.arange(4.0))
    float8.load_(model, tmp_path)
    assert_same_state(model.state_dict() | {"table": model.table}, original.state_dict() | {"table": original.table})


def test_a_plain_attribute_on_meta_is_refused():
    (model := mlp(device="meta"))[0].mask = torch.ones(3, device="meta")
    with pytest.raises(ValueError, match=r"0\.mask would stay on the meta device"):
        float8.load_(model, FOREIGN / "ao018_dyn_row")


def test_load_state_dict_in_every_direction(saved, tmp_path):
    state = float8.load(tmp_path)
    (dense := mlp()).load_state_dict(state)
    assert_same_state(
        dense.state_dict(), {k: v.dequantize() if isinstance(v, Float8Tensor) else v for k, v in state.items()}
    )

    (model := quantized_mlp()).load_state_dict(state)
    assert_same_state(model.state_dict(), state)

    model.load_state_dict((dense := mlp()).state_dict())
    float8.quantize_(dense)
    assert_same_state(model.state_dict(), dense.state_dict())

    x = torch.randn(3, 48, dtype=torch.bfloat16)
    for model in (mlp(device="meta"), quantized_mlp(Recipe("tensor"))):
        model.load_state_dict(state, assign=True)
        assert_same_state(model.state_dict(), state)
        torch.testing.assert_close(model(x), saved(x), atol=0.01, rtol=0.02)
