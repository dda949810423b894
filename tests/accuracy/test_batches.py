"""Fitting, `calibrate` and `compare` see each batch as it was given."""

import copy
import threading

import pytest
import torch
from architectures import build, transformers
from support import assert_equal
from torch import nn

import float8
from float8 import Recipe
from float8.accuracy.running import copy_of


class Normalizing(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        torch.manual_seed(0)
        self.in_place, self.layers = in_place, nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))

    def forward(self, inputs):
        x = inputs.pop("x").sub_(3) if self.in_place else inputs["x"] - 3
        return self.layers(x)


def fitted(model, batches):
    float8.quantize_(model, Recipe("tensor", "static"), batches=batches)
    return [(layer.weight.dequantize(), layer.weight.input_scale) for layer in model.layers[::2]]


def compared(model, batches):
    float8.quantize_(quantized := copy.deepcopy(model))
    result = float8.compare(model, quantized, batches)
    return torch.tensor([result.error, *(layer.harm for layer in result.layers)])


@pytest.mark.parametrize("job", [fitted, compared, float8.calibrate])
@pytest.mark.parametrize("writer", ["model", "loader"])
def test_writes_to_a_batch_change_nothing(job, writer):
    data = torch.randn(3, 40, 32) * torch.tensor([5.0, 1.0, 2.0])[:, None, None]
    expected, kept = job(Normalizing(False), [({"x": x},) for x in data]), data.clone()
    reused = ({"x": torch.empty(40, 32)},)

    def loader():
        for x in data:
            reused[0]["x"].copy_(x)
            yield reused

    batches = loader() if writer == "loader" else [({"x": x},) for x in data]
    assert_equal(job(Normalizing(writer == "model"), batches), expected)
    assert_equal(data, kept)


def test_a_cache_keeps_its_length():
    model, ids = build("llama", num_hidden_layers=3), torch.randint(100, (2, 50))
    cache = model(ids[:, :10]).past_key_values  # its tensors have a history
    batch, twin, lengths = {"input_ids": ids[:, 10:], "past_key_values": cache}, copy.deepcopy(model), set()
    twin.register_forward_pre_hook(
        lambda _, __, given: lengths.add(given["past_key_values"].get_seq_length()), with_kwargs=True
    )
    assert float8.compare(model, twin, [batch, batch]).error == 0
    float8.calibrate(twin, [batch, batch])
    assert all(weight.fitted or weight.skipped for weight in float8.quantize_(twin, batches=[batch]).weights)
    assert float8.compare(model, twin, [batch]).error < 0.05
    assert lengths == {10} and cache.get_seq_length() == 10


def test_both_models_draw_the_same_random_numbers():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.ViTMAEModel(transformers.ViTMAEConfig(**sizes, image_size=16, patch_size=4))
    assert float8.compare(model, copy.deepcopy(model), [torch.randn(2, 3, 16, 16)]).error == 0


def test_a_copy_holds_only_its_own_rows_and_keeps_repeated_arguments():
    x = torch.randn(100, 8)[3:5]
    first, second = copy_of((x, x))
    assert first is second and first.untyped_storage().nbytes() == 2 * 8 * 4


def test_a_batch_that_cannot_be_copied_is_refused():
    with pytest.raises(TypeError, match=r"its own copy of a batch.*lock"):
        float8.quantize_(Normalizing(False), batches=[({"x": torch.ones(80, 32), "lock": threading.Lock()},)])


def test_a_backward_pass_that_fails_names_the_way_out():
    reference = nn.Sequential(nn.Linear(32, 32), nn.Sigmoid(), nn.ReLU(inplace=True))
    float8.quantize_(model := copy.deepcopy(reference))
    with pytest.raises(RuntimeError, match=r"layers=False.*inplace"):
        float8.compare(reference, model, [torch.randn(4, 32)])
