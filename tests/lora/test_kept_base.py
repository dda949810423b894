"""Whatever happens while LoRAs are set, `set_loras(model, [])` gives the latest base exactly, or the step raises."""

import copy
import pickle

import accelerate
import pytest
import torch
from denoisers import WEIGHTS_ONLY, flux_pipeline, random_lora
from diffusers.hooks import apply_group_offloading
from support import assert_equal, assert_same_storage
from torch import nn

import float8
from float8 import Float8Tensor

X = torch.linspace(-1, 1, 128).view(2, 64)


def build(device="cpu"):
    """An fp8 layer and a dense one."""
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).to(device).requires_grad_(False)
    float8.quantize_(model, WEIGHTS_ONLY, overrides={"1": None})
    return model


def merged(model, lora):
    float8.apply_lora_(model := copy.deepcopy(model), lora)
    return model


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype
        (assert_same_storage if isinstance(tensor, Float8Tensor) else assert_equal)(actual[name], tensor)


def assert_same_parameters(actual, expected):
    assert_same_state(dict(actual.named_parameters()), dict(expected.named_parameters()))


@pytest.fixture(params=["resident", "offloaded"])
def placed(request, device):
    """A model with LoRAs set, its base, and the LoRA."""
    base = build()
    model, lora = copy.deepcopy(base), random_lora(base)
    if request.param == "offloaded":
        apply_group_offloading(model, torch.device(device), offload_type="leaf_level", use_stream=device == "cuda")
    else:
        model.to(device)
    float8.set_loras(model, lora)
    return model, base, lora


def test_a_state_dict_holds_the_base(device, placed):
    model, base, lora = placed
    assert_same_state(state := model.state_dict(), base.state_dict())
    assert_same_state(model[0].state_dict(), base[0].state_dict())
    model.load_state_dict(state)
    assert_equal(model(X.to(device)), merged(base, lora).to(device)(X.to(device)))
    float8.set_loras(model, [])
    assert_same_parameters(model, base)


@pytest.mark.parametrize("is_dense", [False, True])
def test_a_load_becomes_the_base_and_keeps_the_loras(device, placed, is_dense):
    model, _, lora = placed
    new = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    dense_state = copy.deepcopy(new.state_dict())
    float8.quantize_(new, WEIGHTS_ONLY, overrides={"1": None})
    model(X.to(device))
    model.load_state_dict(dense_state if is_dense else new.state_dict())
    assert_equal(model(X.to(device)), merged(new, lora).to(device)(X.to(device)))
    float8.set_loras(model, [])
    assert_same_parameters(model, new)


@pytest.mark.parametrize("assign", [False, True])
def test_casts_and_a_load(assign):
    base = copy.deepcopy(model := build())
    float8.set_loras(model, lora := random_lora(model))
    model.bfloat16().float()
    assert_same_state(model.state_dict(), base.bfloat16().float().state_dict())
    model.bfloat16().load_state_dict((new := build().bfloat16()).state_dict(), assign=assign)
    assert_same_parameters(model, merged(new, lora))
    float8.set_loras(model, [])
    assert_same_parameters(model, new)


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.add_(1),
        lambda w: w.data.mul_(2),
        lambda w: w[:3].copy_(w[3:6].clone()),
        lambda w: w.view(-1)[5].zero_(),
        lambda w: setattr(w, "data", w + 0.01),
    ],
)
def test_a_write_to_a_merged_fp8_weight_raises(device, write):
    base = copy.deepcopy(model := build(device))
    float8.set_loras(model, lora := random_lora(model))
    with pytest.raises(RuntimeError, match=r"Take them off with set_loras\(model, \[\]\)"):
        write(model[0].weight)
    assert_same_parameters(model, merged(base, lora))
    float8.set_loras(model, [])
    assert_same_parameters(model, base)
    write(model[0].weight)


@pytest.mark.parametrize("write", [lambda w: w.add_(1e-3), lambda w: w[:8].zero_(), lambda w: w.data.mul_(2)])
@pytest.mark.parametrize("layer", [0, 1])
def test_a_write_that_cannot_be_stopped_is_never_taken_for_the_base(layer, write):
    base = build()
    float8.set_loras(model := copy.deepcopy(base), random_lora(base))
    write((model := copy.deepcopy(model).half())[layer].weight)  # a copy or a move ends the protection
    for action in (model.state_dict, lambda: float8.set_loras(model, [])):
        with pytest.raises(ValueError, match=f"^{layer}.weight changed while LoRAs were set"):
            action()
    float8.set_loras(model, [])
    assert_same_parameters(model, base.half())


def test_a_replaced_weight_is_the_new_base():
    float8.set_loras(model := build(), random_lora(model))
    new = build()
    model[0].weight, model[1].weight.data = new[0].weight, new[1].weight.clone()
    float8.set_loras(model, [])
    for layer in (0, 1):
        assert_equal(model[layer].weight, new[layer].weight)


def test_a_write_to_the_state_dict_is_not_ignored():
    float8.set_loras(model := build(), random_lora(model))
    new = build()
    for name, tensor in model.state_dict().items():  # this is how torch.distributed.checkpoint loads
        tensor.copy_(new.get_parameter(name))
    with pytest.raises(RuntimeError, match="call set_loras again"):
        model(X)


def test_offloading_by_way_of_the_state_dict_keeps_the_loras():
    base = copy.deepcopy(model := build())
    float8.set_loras(model, lora := random_lora(model))
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert_equal(model(X), merged(base, lora)(X))
    float8.set_loras(model, [])
    assert_equal(model(X), base(X))

    float8.set_loras(model := copy.deepcopy(base), lora)
    accelerate.cpu_offload(model, torch.device("cpu"), preload_module_classes=["Sequential"])
    with pytest.raises(RuntimeError, match="call set_loras again"):
        model(X)


def test_offloading_to_accelerates_dense_files_keeps_the_loras(tmp_path):
    base = copy.deepcopy(model := build())
    float8.set_loras(model, lora := random_lora(model))
    accelerate.disk_offload(model, tmp_path, torch.device("cpu"))
    assert_equal(model(X), merged(base, lora)(X))
    float8.set_loras(model, [])
    assert_equal(model(X), base(X))


def test_loras_under_a_parametrization_are_not_passed_by():
    base = copy.deepcopy(model := build())
    float8.set_loras(model, random_lora(model))
    nn.utils.parametrize.register_parametrization(model[1], "weight", nn.Identity())
    with pytest.raises(ValueError, match=r"1\.weight has LoRAs set, but is no longer a parameter"):
        float8.set_loras(model, [])
    nn.utils.parametrize.remove_parametrizations(model[1], "weight", leave_parametrized=False)
    float8.set_loras(model, [])
    assert_equal(model(X), base(X))


def test_whatever_shares_the_memory_is_left_alone(device):
    model, other = build(device), build(device)
    base = copy.deepcopy(model)
    other.load_state_dict(model.state_dict(), assign=True)
    float8.set_loras(model, lora := random_lora(model))
    assert_same_parameters(other, base)
    other[0].weight.data = model[0].weight
    float8.set_loras(model, [])
    assert_same_storage(other[0].weight, merged(base, lora)[0].weight)

    other[0].weight = model[0].weight
    float8.set_loras(model, lora)
    with pytest.raises(ValueError, match="shared with another model"):
        float8.set_loras(other, lora)


def test_nothing_of_the_loras_stays_on_the_model():
    size = len(pickle.dumps(model := build()))
    float8.set_loras(model, random_lora(model))
    model.state_dict()
    float8.set_loras(model, [])
    assert b"lora" not in (pickled := pickle.dumps(model)) and len(pickled) < 1.01 * size


def test_a_call_on_a_pipeline_does_not_undo_one_on_its_part():
    float8.quantize_(pipeline := flux_pipeline())
    base, lora = copy.deepcopy(pipeline.transformer), random_lora(pipeline.transformer, "transformer.")
    float8.set_loras(pipeline.transformer, lora)
    float8.set_loras(pipeline, random_lora(pipeline.text_encoder, "text_encoder."))
    with pytest.raises(ValueError, match=r"^transformer has LoRAs from a call of its own"):
        float8.set_loras(pipeline, [(lora, 0.5)])
    assert_same_parameters(pipeline.transformer, merged(base, lora))
    float8.set_loras(pipeline, [])
    assert_same_parameters(pipeline.transformer, base)


@pytest.mark.parametrize("merge", [float8.set_loras, float8.apply_lora_])
def test_an_adapter_on_one_of_two_tied_layers_is_refused(merge):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match=r"0\.weight is tied to 1\.weight"):
        merge(model, random_lora(model[:1]))
