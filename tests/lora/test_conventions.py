"""What a header or a config says about an adapter's tensors is followed, or refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import float8
from float8.lora.files import Lora

UP, DOWN = torch.arange(32.0).view(8, 4) / 32, torch.arange(32.0).view(4, 8).cos()
FACTORS = {"q.lora_A.weight": DOWN, "q.lora_B.weight": UP}


def merged(folder, header, tensors=FACTORS):
    model = nn.ModuleDict({"q": nn.Linear(8, 8)})
    nn.init.zeros_(model.q.weight)
    save_file(tensors, folder / "a.safetensors", header)
    float8.apply_lora_(model, folder / "a.safetensors")
    return model.q.weight.detach()


@pytest.mark.parametrize(
    ("header", "scale"),
    [
        ({"alpha": "1"}, 1 / 4),
        ({"lora_alpha": "8.0", "lora_rank": "4"}, 2),
        ({"lora_config": json.dumps({"r": 4, "lora_alpha": 1, "use_rslora": True})}, 1 / 2),
        ({"ss_network_alpha": "4.0", "ss_network_dim": "4", "ss_scale_weight_norms": "2"}, 1),
        ({"format": "pt", "guidance_scale": "3.5", "lora_scale": "1.0", "use_rslora": "False", "upscaler": "x"}, 1),
    ],
)
def test_the_scale_in_a_header(header, scale, tmp_path):
    torch.testing.assert_close(merged(tmp_path, header), UP @ DOWN * scale)


def test_alpha_tensors_outrank_the_header(tmp_path):
    header, tensors = {"alpha": "1", "ss_network_alpha": "3"}, FACTORS | {"q.alpha": torch.tensor(2.0)}
    torch.testing.assert_close(merged(tmp_path, header, tensors), UP @ DOWN / 2)


@pytest.mark.parametrize(
    "header",
    [
        {"alpha": "eight"},
        {"alpha": "nan"},
        {"lora_alpha": "2", "alpha": "1"},
        {"ss_network_alpha": "1", "ss_network_dim": "4"},
        {"lora_scale": "0.5"},
        {"alpha_folded": "true", "alpha": "1"},
        {"use_rslora": "True", "alpha": "1"},
    ],
)
def test_a_header_that_is_unclear(header, tmp_path):
    with pytest.raises(ValueError, match=rf"a\.safetensors: .*{next(iter(header))}"):
        merged(tmp_path, header)


def test_an_unknown_option(tmp_path):
    def header(value):
        return {"lora_adapter_metadata": json.dumps({"lora_alpha": 8, "lora_dropout": 0.1, "gain": value})}

    torch.testing.assert_close(merged(tmp_path, header(None)), UP @ DOWN * 2)
    with pytest.raises(ValueError, match=r"a\.safetensors: it sets gain to 2"):
        merged(tmp_path, header(2))


def test_factors_keep_their_values_when_their_file_is_overwritten(tmp_path):
    save_file(FACTORS, tmp_path / "a")
    save_file({key: -value for key, value in FACTORS.items()}, tmp_path / "b")
    lora = Lora(tmp_path / "a")
    shutil.copyfile(tmp_path / "b", tmp_path / "a")
    assert torch.equal(lora.layers["q"]["up"], UP)


def merge_into_experts(folder, config, columns=8, is_marked=False, transposes=False, is_grouped=False):
    """Stores an update of 3 experts, in the layout that the last two arguments describe, and checks the merge."""
    model = nn.ModuleDict({"experts": nn.ParameterDict({"w": torch.zeros(3, 8, columns)})})
    model.experts.is_transposed = is_marked
    up, down = torch.randn(3, 8, 2), torch.randn(3, 2, columns)
    b, a = (down.mT, up.mT) if transposes else (up, down)
    b = b.permute(1, 0, 2) if is_grouped else b.permute(1, 2, 0)
    tensors = {"experts.lora_A.weight": a.flatten(0, 1), "experts.lora_B.weight": b.flatten(1)}
    save_file({key: value.contiguous() for key, value in tensors.items()}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"target_parameters": ["experts.w"]} | config))
    float8.apply_lora_(model, folder)
    torch.testing.assert_close(model.experts.w.detach(), up @ down)


@pytest.mark.parametrize(
    ("version", "columns", "is_marked", "transposes"),
    [
        *(("0.18.1", columns, is_marked, True) for columns in (8, 4) for is_marked in (False, True)),
        ("0.19.0", 8, False, True),
        ("0.19.0", 8, True, False),
        ("0.19.1", 8, False, False),
        ("0.22.1.dev0@abc", 8, True, True),
        (None, 8, True, True),
        (None, 4, False, True),
        (None, 4, False, False),
    ],
)
def test_experts_of_each_release_of_peft(version, columns, is_marked, transposes, tmp_path):
    merge_into_experts(tmp_path, {"peft_version": version}, columns, is_marked, transposes)


TODAY = {"peft_version": "0.21.0"}
UNSLOTH = TODAY | {"auto_mapping": {"unsloth_fixed": True}}
BY_PARAMETER = {"lora_B_layout": "rank_major", "parameters": {"w": {"lora_B_layout": "grouped_by_expert"}}}


@pytest.mark.parametrize(
    ("config", "is_grouped"),
    [
        ({"lora_B_layout": "grouped_by_expert"}, True),
        ({"lora_B_layout": "rank_major"}, False),
        ({"unsloth_fused_expert_lora": BY_PARAMETER}, True),
    ],
)
def test_experts_in_the_order_that_the_config_states(config, is_grouped, tmp_path):
    merge_into_experts(tmp_path, UNSLOTH | config, is_grouped=is_grouped)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({}, "Set peft_version"),
        ({"peft_version": "0.19.1.dev0@abc"}, "Set peft_version"),
        (UNSLOTH, "Add lora_B_layout"),
        (TODAY | {"lora_B_layout": "mixed"}, "'mixed' is unknown"),
        (TODAY | {"unsloth_fused_expert_lora": {"lora_A_layout": "rank_major"}}, "lora_A_layout"),
    ],
)
def test_experts_whose_layout_is_not_known(config, cause, tmp_path):
    with pytest.raises(ValueError, match=rf"adapter_model\.safetensors: experts\.w: .*{cause}"):
        merge_into_experts(tmp_path, config)
