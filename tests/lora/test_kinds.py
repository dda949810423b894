"""Each kind of adapter gives the result of the library that trained it, or is refused."""

import copy
import json
import shutil

import peft
import pytest
import torch
from architectures import build, dequantized, logits
from safetensors.torch import save_file
from support import assert_same_storage, codes, kept_share, relative_error
from torch import nn

import float8
from float8 import Float8Tensor


def network():
    return nn.Sequential(nn.Conv2d(16, 32, 3), nn.Flatten(), nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 256))


def trained(model, config, folder=None, spread=0.1):
    tuned = peft.get_peft_model(copy.deepcopy(model), config).eval()
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * spread
    if folder:
        tuned.save_pretrained(folder)
    return tuned


ALL = {"target_modules": ["0", "2", "4"], "r": 2}
CONFIGS = {
    "patterns": peft.LoraConfig(**ALL, lora_alpha=3, rank_pattern={"4": 8}, alpha_pattern={"^2": 7}, use_rslora=True),
    "bias": peft.LoraConfig(**ALL, lora_alpha=3, lora_bias=True),
    "dora": peft.LoraConfig(target_modules=["2", "4"], r=2, lora_alpha=3, use_dora=True),
    "loha": peft.LoHaConfig(**ALL, alpha=3),
    "loha, tucker": peft.LoHaConfig(**ALL, alpha=3, use_effective_conv2d=True),
    "lokr": peft.LoKrConfig(**ALL, alpha=3, decompose_both=True, use_effective_conv2d=True),
    "lokr, whole factors": peft.LoKrConfig(**ALL | {"r": 64}, alpha=32),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_peft_adapters(kind, device, tmp_path):
    float8.quantize_(model := network(), convolutions=True)
    dense, x = dequantized(model), torch.randn(5, 16, 3, 3)
    tuned, on_device, base = (
        trained(dense, CONFIGS[kind], tmp_path, 0.2),
        copy.deepcopy(model).to(device),
        dense.state_dict(),
    )
    for each in (dense, model, on_device):
        float8.apply_lora_(each, tmp_path)
    torch.testing.assert_close(dense(x), tuned(x))
    for name in ("0.weight", "2.weight", "4.weight"):
        assert_same_storage(on_device.get_parameter(name), w := model.get_parameter(name))
        if (update := dense.get_parameter(name) - base[name]).any():
            noise = 0.04 * base[name].norm() / update.norm() / update.numel() ** 0.5  # at most, of the projection
            assert kept_share(w.dequantize() - base[name], update) == pytest.approx(1, abs=0.01 + 4 * noise.item())
            assert relative_error(w.dequantize(), dense.get_parameter(name)) < 0.05


def test_dora_of_a_convolution_and_of_transposed_weights(tmp_path):
    model = nn.Sequential(nn.Conv2d(8, 8, 3))
    tuned = trained(model, peft.LoraConfig(target_modules=["0"], use_dora=True), tmp_path)
    float8.apply_lora_(model, tmp_path)
    torch.testing.assert_close(model[0].weight, tuned.merge_and_unload()[0].weight)

    float8.quantize_(model := build("gpt2"))
    config = peft.LoraConfig(target_modules=["c_attn", "c_proj"], use_dora=True, fan_in_fan_out=True)
    tuned = trained(dense := dequantized(model), config, tmp_path, 0.02)
    for each in (dense, model):
        float8.apply_lora_(each, tmp_path)
    torch.testing.assert_close(logits(dense), logits(tuned))
    assert relative_error(*(each.transformer.h[0].attn.c_proj.weight for each in (model, dense))) < 0.05


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_peft_adapters_on_stacked_experts(family, device, tmp_path):
    float8.quantize_(model := build(family))
    dense, names = dequantized(model), [f"model.layers.0.mlp.experts.{each}_proj" for each in ("gate_up", "down")]
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}
    config = peft.LoraConfig(r=2, lora_alpha=3, alpha_pattern={"down_proj": 5}, **targets)
    tuned, base = trained(dense, config, tmp_path, 0.02), dense.state_dict()
    for each in (dense, model.to(device)):
        assert set(float8.apply_lora_(each, tmp_path)) == {*names, "model.layers.0.self_attn.q_proj.weight"}
    torch.testing.assert_close(logits(dense), logits(tuned))
    for name in names:
        change = model.get_parameter(name).dequantize().cpu() - base[name]
        assert kept_share(change, dense.get_parameter(name) - base[name]) == pytest.approx(1, abs=0.03)


def test_lycoris_conventions():
    """Its alpha leaves whole Kronecker factors alone, and its magnitudes may be for the inputs."""
    model, one = nn.ModuleDict({name: nn.Conv2d(4, 6, 3) for name in "abcd"}), torch.tensor(1.0)
    base = {name: layer.weight.detach().clone() for name, layer in model.items()}
    up, mid, down = torch.randn(6, 2, 1, 1), torch.randn(2, 2, 3, 3), torch.randn(2, 4, 1, 1)
    left, right, magnitudes = (
        torch.randn(2, 2),
        torch.randn(3, 2, 3, 3),
        (torch.rand(6, 1, 1, 1), torch.rand(1, 4, 1, 1)),
    )
    locon = {"lora_up.weight": up, "lora_mid.weight": mid, "lora_down.weight": down, "alpha": one}
    layers = {"a": locon, "b": locon | {"dora_scale": magnitudes[0]}, "c": locon | {"dora_scale": magnitudes[1]}}
    layers["d"] = {"lokr_w1": left, "lokr_w2": right, "alpha": one * torch.inf}
    lora = {f"lora_unet_{name}.{part}": value for name, parts in layers.items() for part, value in parts.items()}
    float8.apply_lora_(model, [(lora, 0.5)])

    update = torch.einsum("oi,ijkl,jc->ockl", up.flatten(1), mid, down.flatten(1)) / 2
    full = {"a": base["a"] + update, "d": base["d"] + torch.kron(left[:, :, None, None], right)}
    for name, magnitude, dims in zip("bc", magnitudes, ((1, 2, 3), (0, 2, 3)), strict=True):
        full[name] = magnitude * (base[name] + update) / torch.linalg.vector_norm(base[name] + update, 2, dims, True)
    for name, layer in model.items():
        torch.testing.assert_close(layer.weight, (base[name] + full[name]) / 2)


def test_any_kind_splits_over_q_k_and_v():
    def attention():
        return nn.ModuleDict({"attn": nn.ModuleDict({f"to_{each}": nn.Linear(8, 8) for each in "qkv"})})

    lokr = {"lokr_w1": torch.randn(4, 2), "lokr_w2": torch.randn(6, 4)}
    loha = {f"hada_w{i}_{side}": torch.randn(shape) for i in "12" for side, shape in (("a", (24, 2)), ("b", (2, 8)))}
    for parts in (lokr, loha, lokr | {"dora_scale": torch.rand(24, 1)}):
        split, joined = attention(), nn.ModuleDict({"attn": nn.ModuleDict({"to_qkv": nn.Linear(8, 24)})})
        joined.attn.to_qkv.weight.data = torch.cat([layer.weight for layer in split.attn.values()])
        for model in (split, joined):
            float8.apply_lora_(model, {f"attn.to_qkv.{part}": value for part, value in parts.items()})
        assert torch.equal(torch.cat([layer.weight for layer in split.attn.values()]), joined.attn.to_qkv.weight)
    with pytest.raises(ValueError, match="norms run along the inputs"):
        float8.apply_lora_(split, {f"attn.to_qkv.{k}": v for k, v in (lokr | {"dora_scale": torch.rand(1, 8)}).items()})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights='pissa_niter_4'"),
        ({"init_lora_weights": "olora"}, "init_lora_weights='olora'"),
        ({"peft_type": "ADALORA"}, "PEFT's ADALORA"),
        ({"use_something_new": True}, "it sets use_something_new to True"),
        ({"use_dora": True}, "has no magnitude"),
        ({"alpha_pattern": ["2"]}, "'alpha_pattern' should be of type dict"),
        ({"alpha_pattern": {"*.2": 4}}, "is not a valid pattern"),
        ({"rank_pattern": {"(.*)*x": 4}}, "repeats too much"),
        ({"lora_alpha": 1e38}, "may overflow"),
        ({"r": 3}, "has rank 2, but the adapter_config.json beside it says 3"),
    ],
)
def test_a_renamed_file_obeys_the_config_beside_it(changes, cause, tmp_path, monkeypatch):
    model, x = network(), torch.randn(5, 16, 3, 3)
    tuned = trained(model, peft.LoraConfig(**ALL, lora_alpha=16), tmp_path, spread=1)
    shutil.move(tmp_path / "adapter_model.safetensors", tmp_path / "style.safetensors")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    float8.set_loras(model, "~/style.safetensors")
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(ValueError, match=cause):
        float8.set_loras(model, tmp_path / "style.safetensors")
    assert relative_error(model(x), tuned(x)) < 1e-4


def test_an_overflow_in_one_weight_leaves_all_as_they_were():
    float8.quantize_(model := network())
    before = model[2].weight.clone()
    lora = {"2.diff": torch.ones(256, 32), "4.lora_A.weight": torch.full((1, 256), 1e25)}
    with pytest.raises(ValueError, match=r"4\.weight is not finite, or so large"):
        float8.apply_lora_(model, lora | {"4.lora_B.weight": torch.full((256, 1), 1e25)})
    assert_same_storage(model[2].weight, before)


def test_successive_merges_have_their_own_noise(tmp_path):
    """Even of one LoRA, and through a file."""
    float8.quantize_(model := nn.Sequential(nn.Linear(256, 256)))
    base, up, down = model[0].weight.dequantize(), torch.randn(256, 4), torch.randn(4, 256)
    up *= 0.01 * base.norm() / (up @ down).norm()
    save_file({"0.lora_B.weight": up, "0.lora_A.weight": down}, tmp_path / "lora.safetensors")
    noises = []
    for _ in range(2):
        before = model[0].weight.dequantize()
        float8.apply_lora_(model, tmp_path / "lora.safetensors")
        noises.append((model[0].weight.dequantize() - before - up @ down).flatten())
        float8.save(model, tmp_path / "model.safetensors")
        float8.load_(model, tmp_path / "model.safetensors")
    assert torch.corrcoef(torch.stack(noises))[0, 1].abs() < 0.03


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("kind", ["dora", "oft"])
def test_pefts_own_merges_keep_a_small_update(kind, safe_merge):
    float8.quantize_(model := nn.Sequential(nn.Linear(256, 256, bias=False)))
    options, eye = {"target_modules": ["0"]}, torch.eye(256)
    config = (
        peft.OFTConfig(r=0, oft_block_size=8, **options) if kind == "oft" else peft.LoraConfig(use_dora=True, **options)
    )
    tuned, before = trained(model, config, spread=1e-3), model(eye)
    update = tuned(eye) - before
    assert update.norm() < 0.01 * before.norm()
    merged = tuned.merge_and_unload(safe_merge=safe_merge)
    assert isinstance(merged[0].weight, Float8Tensor)
    assert kept_share(merged(eye) - before, update) == pytest.approx(1, abs=0.06)


def test_only_an_update_is_rounded_stochastically():
    dense = torch.randn(256, 256)
    w, update = float8.quantize(dense), torch.randn(256, 256) / 200
    for write in (lambda w, values: w.copy_(values), lambda w, values: setattr(w, "data", values)):
        write(updated := w.clone(), w + update)
        assert kept_share(updated.dequantize() - w.dequantize(), update) == pytest.approx(1, abs=0.05)
        for values in (dense, 200 * update):
            write(replaced := w.clone(), values)
            assert_same_storage(replaced, float8.quantize(values))
    layer = nn.Linear(256, 256, bias=False)
    layer.weight = nn.Parameter(w, requires_grad=False)
    layer.load_state_dict({"weight": dense + update})
    assert torch.equal(codes(layer.weight), codes(float8.quantize(dense + update)))


def test_an_adapter_on_a_tied_head_is_refused():
    lora = {"lm_head.lora_A.weight": torch.ones(1, 64), "lm_head.lora_B.weight": torch.ones(100, 1)}
    with pytest.raises(ValueError, match=r"embed_tokens\.weight is tied to lm_head\.weight"):
        float8.apply_lora_(build("tied_llama"), lora)
