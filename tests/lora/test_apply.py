"""LoRA files on whole models, and real PEFT."""

import copy
import json

import peft
import pytest
import torch
import transformers
from expecttest import assert_expected_inline
from safetensors.torch import save_file
from support import assert_same_storage, codes, kept_share
from torch import nn

import float8
from float8 import Float8Tensor


def network(device="cpu"):
    block = nn.ModuleDict({"to_q": nn.Linear(512, 512), "to_k": nn.Linear(512, 512), "conv": nn.Conv2d(8, 16, 3)})
    model = nn.ModuleDict({"blocks": nn.ModuleList([block])}).to(device)
    float8.quantize_(model)
    return model


def factors(rank=4):
    return torch.randn(512, rank) / 100, torch.randn(rank, 512) / 100


def peft_keys(layer, up, down):
    return {f"transformer.{layer}.lora_B.weight": up, f"transformer.{layer}.lora_A.weight": down}


def kohya_keys(layer, up, down, alpha):
    name = "lora_unet_" + layer.replace(".", "_")
    return {f"{name}.lora_up.weight": up, f"{name}.lora_down.weight": down, f"{name}.alpha": torch.tensor(alpha)}


def test_files_of_both_styles_add_up_at_their_strengths(device, tmp_path):
    model, first, second = network(device), factors(), factors(8)
    convolution = torch.randn(16, 2, 1, 1), torch.randn(2, 8, 3, 3)
    save_file(peft_keys("blocks.0.to_q", *first), tmp_path / "style é.safetensors")
    save_file(
        kohya_keys("blocks.0.to_q", *second, 2.0) | kohya_keys("blocks.0.conv", *convolution, 2.0),
        tmp_path / "b.safetensors",
    )
    base = model.state_dict()
    originals = copy.deepcopy(base)
    names = float8.apply_lora_(model, [(tmp_path / "style é.safetensors", 0.5), (tmp_path / "b.safetensors", -3.0)])
    assert names == ["blocks.0.to_q.weight", "blocks.0.conv.weight"]

    block = model.blocks[0]
    change = (block.to_q.weight.dequantize() - base[names[0]].dequantize()).cpu()
    assert kept_share(change, first[0] @ first[1]) == pytest.approx(0.5, abs=0.05)
    assert kept_share(change, second[0] @ second[1]) == pytest.approx(-3 * 2 / 8, abs=0.05)
    update = -3 * (convolution[0].flatten(1) @ convolution[1].flatten(1)).view(16, 8, 3, 3)
    torch.testing.assert_close((block.conv.weight - base[names[1]]).cpu(), update)
    assert_same_storage(base[names[0]], originals[names[0]])
    assert_same_storage(block.to_k.weight, originals["blocks.0.to_k.weight"])


def test_order_and_device_do_not_change_the_bytes(device):
    model, shared = network(), factors()
    model.blocks[0].to_k.weight.data = model.blocks[0].to_q.weight.data.clone()
    loras = [
        (peft_keys("blocks.0.to_q", *each) | peft_keys("blocks.0.to_k", *each), 1.0)
        for each in (shared, factors(), factors())
    ]
    reordered, reseeded = copy.deepcopy(model).to(device), copy.deepcopy(model)
    float8.apply_lora_(model, loras)
    float8.apply_lora_(reordered, [(dict(reversed(keys.items())), strength) for keys, strength in reversed(loras)])
    float8.apply_lora_(reseeded, loras, seed=1)
    block = model.blocks[0]
    for name in ("to_q", "to_k"):
        assert_same_storage(reordered.blocks[0][name].weight, block[name].weight)
    assert not torch.equal(codes(block.to_q.weight), codes(block.to_k.weight))
    assert not torch.equal(codes(block.to_q.weight), codes(reseeded.blocks[0].to_q.weight))


def test_a_fault_is_named_before_anything_changes(tmp_path):
    model, (up, down) = network(), factors()
    good, before = peft_keys("blocks.0.to_q", up, down), model.blocks[0].to_q.weight.clone()
    (tmp_path / "cut.safetensors").write_bytes(b"\xff\x00\x00\x00\x00\x00\x00\x00{")
    messages = []
    for bad in [
        peft_keys("blocks.1.to_q", up, down) | {"blocks.0.to_k.oft_blocks": up},
        peft_keys("blocks.0.to_k", up[:9], down),
        peft_keys("blocks.0.to_k", up * torch.inf, down),
        {"blocks.0.to_k.lora_A.weight": down},
        tmp_path / "cut.safetensors",
        tmp_path / "absent",
    ]:
        with pytest.raises((ValueError, FileNotFoundError)) as error:
            float8.apply_lora_(model, [(good, 1.0), (bad, 1.0)])
        messages.append(str(error.value).replace(str(tmp_path), "").partition(": Error")[0])
        assert_same_storage(model.blocks[0].to_q.weight, before)
    assert_expected_inline(
        "\n".join(messages),
        """\
these keys of the LoRA match no weight of the model: blocks.0.to_k.oft_blocks, transformer.blocks.1.to_q.lora_A.weight, transformer.blocks.1.to_q.lora_B.weight. strict=False leaves them out
the LoRA: transformer.blocks.0.to_k: it is an update [9, 512], but blocks.0.to_k.weight needs [512, 512]
the LoRA holds NaN or inf for transformer.blocks.0.to_k
the LoRA has no up matrix for blocks.0.to_k
/cut.safetensors is not a whole safetensors file
there is no LoRA at /absent""",
    )


def language_model(family, device):
    if family == "gpt2":
        config = transformers.GPT2Config(n_embd=128, n_layer=1, n_head=2, vocab_size=64, bos_token_id=0, eos_token_id=0)
    else:
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=64, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    float8.quantize_(model)
    return model


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_peft_trains_merges_and_saves(device, family, tmp_path):
    base = language_model(family, device)
    weights = {name: w.dequantize() for name, w in base.named_parameters() if isinstance(w, Float8Tensor)}
    options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "fan_in_fan_out": family == "gpt2"}
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**options)).eval()
    tokens = torch.randint(64, (4, 12), device=device)

    def loss_of(model):
        return model(tokens, labels=tokens).loss

    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 2e-3)
    first_loss = loss_of(model).item()
    for _ in range(20):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    gain = first_loss - loss_of(model).item()
    assert gain > 0.3

    updates = {
        name: model.base_model.model.get_submodule(name.removesuffix(".weight")).get_delta_weight("default")
        for name in weights
    }
    model.save_pretrained(tmp_path)
    configuration = tmp_path / "adapter_config.json"
    configuration.write_bytes(
        b"\xef\xbb\xbf" + json.dumps(json.loads(configuration.read_text()), indent=1).replace("\n", "\r\n").encode()
    )
    float8.apply_lora_(base, tmp_path)
    for merged in (model.merge_and_unload(), base):
        assert first_loss - loss_of(merged).item() == pytest.approx(gain, rel=0.05)
        for name, update in updates.items():
            assert isinstance(w := merged.get_parameter(name), Float8Tensor)
            assert kept_share(w.dequantize() - weights[name], update) == pytest.approx(1, abs=0.02)


def test_an_fp8_convolution_takes_its_adapter(device):
    model, up, down = (
        nn.Sequential(nn.Conv2d(64, 128, 3)).to(device),
        torch.randn(128, 2, 1, 1),
        torch.randn(2, 64, 3, 3),
    )
    float8.quantize_(model, convolutions=True)
    before = model[0].weight.dequantize()
    float8.apply_lora_(model, [(kohya_keys("0", up, down, 2.0), 1e-3)])
    assert isinstance(model[0].weight, Float8Tensor)
    change = (model[0].weight.dequantize() - before).flatten(1).cpu()
    assert kept_share(change, 1e-3 * up.flatten(1) @ down.flatten(1)) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("text", "cause"), [("{", "not valid JSON"), ("[" * 10**5, "its JSON is nested")], ids=["cut short", "too deep"]
)
def test_a_damaged_configuration_is_named(tmp_path, text, cause):
    save_file({"0.lora_A.weight": torch.ones(1, 8)}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(text)
    with pytest.raises(ValueError, match=rf"adapter_config\.json: {cause}"):
        float8.apply_lora_(nn.Sequential(nn.Linear(8, 8)), tmp_path)
