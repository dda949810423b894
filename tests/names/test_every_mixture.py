"""Each of transformers' mixtures is exported, is opened again, and takes adapters. transformers is the judge."""

import copy
import json
import re

import peft
import pytest
import torch
from every_architecture import MIXTURES, build
from safetensors.torch import load_file, save_file
from support import assert_equal
from sweeps import sample

import float8
from float8 import Float8Tensor, Recipe

ALWAYS = {"gemma4_text", "mixtral"}
SAMPLE = sorted({*sample(MIXTURES, 3, "mixtures"), *ALWAYS})
# On the hub their experts are stacks that are transposed or interleaved, and that no reader takes one by one.
NO_PLACE = re.compile(r"aria.*|ergo|gpt_oss|openai_privacy_filter|inkling.*")
# One ties its encoder to its decoder. In the others, transformers renumbers experts or permutes rows as it loads.
REFUSED = {"diffusion_gemma": "is tied to", "ernie4_5_vl_moe": "match no weight", "mistral_large4": "match no weight"}


def experts_of(model):
    """Towers stay dense. So do DBRX's experts, which are joined into matrices that are no layer's weights."""
    named = [(name, each) for name, each in model.named_parameters() if "vision_tower" not in name]
    return [name for name, each in named if "expert" in name and "bias" not in name and each.ndim == 3] or [
        f"{name}.weight" for name, each in model.named_modules() if "experts." in name and type(each) is torch.nn.Linear
    ]


def test_the_list_is_transformers_own():
    assert {*ALWAYS, "gemma4", "llama4", "qwen3_moe", "switch_transformers"} <= set(MIXTURES)


@pytest.mark.filterwarnings("ignore:.*cannot be put in the hub's layout")
@pytest.mark.parametrize(("format", "granularity"), [("compressed-tensors", "row"), ("fp8", (16, 16))])
@pytest.mark.parametrize("name", SAMPLE)
def test_an_export_keeps_its_experts_in_fp8(name, format, granularity, tmp_path):
    float8.quantize_(model := build(name), Recipe(granularity))
    state, experts = model.state_dict(), experts_of(model)
    assert bool(experts) == (name != "dbrx") and all(isinstance(state[key], Float8Tensor) for key in experts)
    has_place = not NO_PLACE.fullmatch(name)
    float8.save(model, tmp_path, format, reader="other", requantize=not has_place)
    float8.load_(loaded := build(name), tmp_path)
    for other in (loaded.state_dict(), float8.from_pretrained(tmp_path).state_dict()):
        for key, wanted in state.items():
            assert_equal(other[key] + 0, wanted + 0)
        assert not has_place or all(isinstance(other[key], Float8Tensor) for key in experts)


@pytest.mark.parametrize("name", ["gemma4_text", "llama4_text"])
def test_experts_that_transformers_has_only_stacked(name, tmp_path):
    """A round trip would not show halves that are swapped on both ways."""
    float8.quantize_(model := build(name))
    float8.save(model, tmp_path, "compressed-tensors", reader="other")
    key, stored = experts_of(model)[0], float8.load(tmp_path)
    expert, turned = key.replace("gate_up_proj", "1"), torch.t if name == "llama4_text" else torch.clone
    gate, up = turned(model.get_parameter(key).detach()[1] + 0).chunk(2)
    assert_equal(stored[f"{expert}.gate_proj.weight"] + 0, gate)
    assert_equal(stored[f"{expert}.up_proj.weight"] + 0, up)

    float8.dequantize_(model)
    lora, update = adapter(f"{expert}.up_proj", up.shape)
    wanted = model.get_parameter(key).detach().clone()
    wanted[1] = turned(torch.cat([gate, up + update]))
    assert float8.apply_lora_(model, lora) == [key]
    torch.testing.assert_close(model.get_parameter(key), wanted)


def adapter(layer, shape):
    up, down = torch.randn(shape[0], 2), torch.randn(2, shape[1])
    return {f"base_model.model.{layer}.lora_B.weight": up, f"base_model.model.{layer}.lora_A.weight": down}, up @ down


@pytest.mark.parametrize("name", sorted({*SAMPLE, "minimax_m3_vl"}))
def test_an_adapter_under_the_names_of_the_hub(name, tmp_path):
    """Those are the names of earlier releases, which had experts one by one."""
    (model := build(name)).save_pretrained(tmp_path)
    tensors, lora = load_file(file := tmp_path / "model.safetensors"), {}
    for key, weight in tensors.items():
        if re.search(r"\.\d+\..*\.weight$", key) and weight.ndim == 2 and "embed" not in key:
            factors, update = adapter(key.removesuffix(".weight"), weight.shape)
            tensors[key], lora = weight + update, lora | factors
    save_file(tensors, file)
    assert_merges(model, lora, type(model).from_pretrained(tmp_path), REFUSED.get(name))


@pytest.mark.parametrize("name", [name for name in SAMPLE if name not in ("dbrx", "nllb-moe", "switch_transformers")])
def test_an_adapter_of_the_stacks(name, tmp_path):
    merged = trained_on_stacks(model := build(name), tmp_path)
    assert_merges(model, tmp_path, merged, REFUSED[name] if name == "diffusion_gemma" else None)


def test_an_adapter_of_the_stacks_under_an_earlier_name(tmp_path):
    merged = trained_on_stacks(model := build("mixtral"), tmp_path)
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    save_file({key.replace(".mlp.", ".block_sparse_moe."): each for key, each in tensors.items()}, file)
    assert_merges(model, tmp_path, merged)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_single_experts_agree_with_load_adapter(name, tmp_path):
    (model := build(name)).save_pretrained(tmp_path / "base")
    lora, targets = {}, set()
    for key, weight in load_file(tmp_path / "base" / "model.safetensors").items():
        if re.search(r"\.(experts\.\d+\.\w+|q_proj|gate)\.weight$", key):
            lora |= {k: each / 10 for k, each in adapter(key.removesuffix(".weight"), weight.shape)[0].items()}
            targets.add(key.split(".")[-2])
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": sorted(targets)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    save_file(lora, tmp_path / "adapter_model.safetensors")
    (theirs := type(model).from_pretrained(tmp_path / "base")).load_adapter(str(tmp_path))
    float8.apply_lora_(model, tmp_path)
    with torch.no_grad():
        ids = torch.arange(16)[None]
        torch.testing.assert_close(model(ids).logits, theirs(ids).logits, rtol=1e-4, atol=1e-5)


def trained_on_stacks(model, folder):
    """Saves a random adapter of all stacks, and returns PEFT's merge."""
    stacks = sorted({".".join(key.split(".")[-2:]) for key in experts_of(model)})
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=[], target_parameters=stacks, init_lora_weights=False)
    (trained := peft.get_peft_model(copy.deepcopy(model), config)).save_pretrained(folder)
    return trained.merge_and_unload()


def assert_merges(model, lora, wanted, refusal=None):
    if refusal:
        with pytest.raises(ValueError, match=refusal):
            float8.apply_lora_(model, lora)
    else:
        assert float8.apply_lora_(model, lora)
        torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=1e-4, atol=1e-4)
