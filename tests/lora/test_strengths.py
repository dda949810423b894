"""A LoRA's strength as a dict of globs."""

import copy

import diffusers
import pytest
from denoisers import DENOISERS, fp8_flux, random_lora
from support import assert_equal

import float8


def wan_pipeline():
    float8.quantize_(first := DENOISERS["wan"]())
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.WanPipeline(None, None, None, scheduler, first, copy.deepcopy(first))


def assert_same_weights(model, expected):
    for actual, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        assert_equal(actual.detach(), wanted.detach())


@pytest.mark.parametrize("prefix", ["transformer.", "diffusion_model."])
def test_each_of_two_denoisers_gets_its_own_lora(prefix):
    expected = copy.deepcopy(pipeline := wan_pipeline())
    high, low, detail = (random_lora(pipeline.transformer, prefix) for _ in range(3))
    float8.set_loras(pipeline, [(high, {"transformer": 1.0}), (low, {"transformer_2": 0.8}), detail])
    float8.set_loras(expected.transformer, [(high, 1.0), (detail, 1.0)])
    float8.set_loras(expected.transformer_2, [(low, 0.8)])
    assert_same_weights(pipeline.transformer, expected.transformer)
    assert_same_weights(pipeline.transformer_2, expected.transformer_2)


@pytest.mark.parametrize(
    ("glob", "changed"), [("*", {"transformer"}), ("transformer*", {"transformer", "transformer_2"})]
)
def test_only_a_glob_that_names_it_reaches_the_second_denoiser(glob, changed):
    pipeline = wan_pipeline()
    names = float8.set_loras(pipeline, [(random_lora(pipeline.transformer), {glob: 1.0})])
    assert {name.partition(".")[0] for name in names} == changed


def test_the_first_glob_counts_and_reaches_fused_copies():
    model, expected = fp8_flux(), fp8_flux()
    for each in (model, expected):
        each.fuse_qkv_projections()
    lora = random_lora(fp8_flux())
    first = {key: factor for key, factor in lora.items() if ".to_q." in key}
    second = {
        key: factor for key, factor in lora.items() if key.startswith("transformer_blocks.1") and key not in first
    }
    names = float8.apply_lora_(model, [(lora, {"*.to_q": 0.5, "transformer_blocks.1": 2})])
    assert names == float8.apply_lora_(expected, [(first, 0.5), (second, 2)])
    assert "transformer_blocks.0.attn.to_qkv.weight" in names
    assert_same_weights(model, expected)


@pytest.mark.parametrize(
    ("strength", "message"),
    [({"to_q": 1}, "'to_q' in the strength"), ({"*": float("nan")}, "finite"), ({"*": "1"}, "number"), ({}, "number")],
)
def test_a_bad_strength_changes_nothing(strength, message):
    with pytest.raises((ValueError, TypeError), match=message):
        float8.apply_lora_(model := fp8_flux(), [(random_lora(model), strength)])
    assert_same_weights(model, fp8_flux())
