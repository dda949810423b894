"""`set_attention` on models of diffusers and transformers."""

import copy
import pickle

import accelerate
import diffusers
import pytest
import torch
import transformers
from denoisers import random_lora
from every_architecture import build
from language_models import prompts
from support import relative_error
from sweeps import sample
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

import float8
from float8.kernels.registry import cached_plan
from float8.kernels.sdpa import SDPA


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The calls that reach the operation. On a GPU, its kernels take these short ones too."""
    seen, plan = [], SDPA.plan
    monkeypatch.setenv("FLOAT8_DISABLED_KERNELS", "torch_attention")
    monkeypatch.setattr(SDPA, "plan", lambda specs: seen.append(specs) or plan(specs))
    cached_plan.cache_clear()
    # cuDNN's attention alone does not give zeros for a query that sees no key.
    with torch.no_grad(), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        yield seen
    cached_plan.cache_clear()


def wan():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=1, attention_head_dim=64, text_dim=32, freq_dim=32, ffn_dim=64, num_layers=2
    )
    inputs = {"hidden_states": torch.randn(1, 16, 2, 16, 16), "encoder_hidden_states": torch.randn(1, 8, 32)}
    return model, inputs | {"timestep": torch.tensor([5])}


def flux():
    sizes = {"attention_head_dim": 64, "num_attention_heads": 1, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, axes_dims_rope=(16, 24, 24), **sizes)
    inputs = {"hidden_states": torch.randn(1, 128, 64), "encoder_hidden_states": torch.randn(1, 8, 32)}
    inputs |= {"pooled_projections": torch.randn(1, 32), "img_ids": torch.randn(128, 3), "txt_ids": torch.zeros(8, 3)}
    return model, inputs | {"timestep": torch.tensor([0.5])}


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [64]}
    sizes = {"attention_head_dim": 1, "cross_attention_dim": 32, "transformer_layers_per_block": 2}
    model = diffusers.UNet2DConditionModel(layers_per_block=1, **blocks, **sizes)
    return model, {"sample": torch.randn(1, 4, 12, 12), "timestep": 5, "encoder_hidden_states": torch.randn(1, 8, 32)}


def mochi():
    """Its attention modules have no `set_processor`."""
    sizes = {"pooled_projection_dim": 16, "text_embed_dim": 16, "time_embed_dim": 8}
    model = diffusers.MochiTransformer3DModel(num_attention_heads=1, attention_head_dim=64, num_layers=2, **sizes)
    inputs = {"hidden_states": torch.randn(1, 12, 2, 16, 16), "encoder_hidden_states": torch.randn(1, 8, 16)}
    return model, inputs | {"timestep": torch.tensor([5]), "encoder_attention_mask": torch.ones(1, 8).bool()}


def cosmos():
    """Its processors go through diffusers' dispatcher, but name no backend."""
    sizes = {"text_embed_dim": 16, "adaln_lora_dim": 8, "max_size": (4, 32, 32), "concat_padding_mask": False}
    model = diffusers.CosmosTransformer3DModel(num_attention_heads=1, attention_head_dim=64, num_layers=2, **sizes)
    inputs = {"hidden_states": torch.randn(1, 16, 2, 16, 16), "encoder_hidden_states": torch.randn(1, 8, 16)}
    return model, inputs | {"timestep": torch.tensor([5])}


def llama():
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes))
    return model, {"input_ids": torch.randint(3, 50, (2, 140))}


def padded_llama():
    model, inputs = llama()
    return model, inputs | {"attention_mask": (torch.arange(140) >= torch.tensor([[0], [30]])).long()}


def bert():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, num_hidden_layers=2, **sizes))
    return model, padded_llama()[1]


def made(make, device="cpu"):
    """Returns a model in which two attentions are long enough, and the function that runs any such model."""
    model, inputs = make()
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    for name, each in inputs.items():
        if isinstance(each, torch.Tensor):
            inputs[name] = each.to(device, dtype if each.is_floating_point() else None)
    return model.eval().to(device, dtype), lambda model: model(**inputs)[0]


def attributes(model):
    return [(type(each), {name: id(value) for name, value in vars(each).items()}) for each in model.modules()]


@pytest.mark.parametrize("make", [wan, flux, unet, mochi, cosmos, llama, padded_llama, bert])
def test_it_changes_every_attention_and_none_undoes_that(make, device, calls):
    model, run = made(make, device)
    expected, before = run(model), attributes(model)
    for _ in range(2):
        float8.set_attention(model, "fp8")
    assert 0 < relative_error(run(model), expected) < 0.03
    assert len(calls) == 2
    float8.set_attention(model, None)
    assert attributes(model) == before
    assert torch.equal(run(model), expected) and len(calls) == 2


@pytest.mark.parametrize(("make", "glob"), [(wan, "blocks.0"), (unet, "*.transformer_blocks.1"), (llama, "*layers.0")])
def test_exclude_replaces_the_earlier_setting(make, glob, calls):
    model, run = made(make)
    float8.set_attention(model, "fp8")
    float8.set_attention(model, "fp8", exclude=[glob])
    run(model)
    assert len(calls) == 1


def test_a_model_that_shares_the_config_or_the_processors_is_left_alone(calls):
    model, run = made(llama)
    other = transformers.LlamaForCausalLM(model.config)
    float8.set_attention(model, "fp8")
    run(other)
    model, run = made(unet)
    other = copy.deepcopy(model)
    float8.set_attention(model, "fp8")
    other.set_attn_processor(model.attn_processors)
    run(other)
    assert not calls


@pytest.mark.parametrize("make", [wan, llama])
def test_a_copy_keeps_the_setting_and_a_saved_model_does_not(make, calls, tmp_path):
    model, run = made(make)
    expected = run(model)
    float8.set_attention(model, "fp8")
    for duplicate in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(run(duplicate), run(model))
        float8.set_attention(duplicate, None)
        assert torch.equal(run(duplicate), expected)
    assert len(calls) == 8
    model.save_pretrained(tmp_path)
    assert "float8" not in (tmp_path / "config.json").read_text().replace(str(tmp_path), "")


@pytest.mark.parametrize("make", [wan, unet, padded_llama])
def test_a_compiled_model_follows_the_setting(make, device, calls):
    model, run = made(make, device)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for precision, count in ("fp8", 4), (None, 4):
        float8.set_attention(compiled, precision)
        assert torch.equal(run(compiled), run(model)) and len(calls) == count


def test_processors_can_be_replaced_afterwards(calls):
    model, run = made(unet)
    float8.set_attention(model, "fp8")
    model.fuse_qkv_projections()
    run(model)
    model.unfuse_qkv_projections()
    model.set_default_attn_processor()  # These do without torch's attention.
    run(model)
    assert len(calls) == 2


@pytest.mark.parametrize("is_set_first", [True, False])
def test_a_guider_still_skips_the_attention_that_it_perturbs(is_set_first, calls):
    model, run = made(unet)
    blocks, skipped = "mid_block.attentions.0.transformer_blocks", copy.deepcopy(model)
    config = diffusers.LayerSkipConfig([0], blocks, skip_attention=False, skip_attention_scores=True, skip_ff=False)
    float8.set_attention(model, "fp8" if is_set_first else None)
    for each in model, skipped:
        diffusers.apply_layer_skip(each, config)
    if not is_set_first:
        float8.set_attention(model, "fp8")
    assert relative_error(run(model), run(skipped)) < 0.01 and len(calls) == 1


def test_a_pipeline_with_loras_and_offloading(device, calls):
    model, run = made(wan, device)
    float8.quantize_(model)
    vae = diffusers.AutoencoderKL(block_out_channels=[64])
    vae.register_to_config(scale_factor_temporal=4, scale_factor_spatial=8)
    pipeline = diffusers.WanPipeline(None, None, vae, diffusers.FlowMatchEulerDiscreteScheduler(), model)
    lora, before = random_lora(model), attributes(vae)
    float8.set_loras(model, [(lora, 1.0)])
    expected = run(model)
    float8.set_loras(model, [])
    model.cpu().enable_group_offload(torch.device(device), num_blocks_per_group=1)
    float8.set_attention(pipeline, "fp8", exclude=["transformer.blocks.0", "blocks.1.attn2"])
    float8.set_loras(model, [(lora, 1.0)])
    assert 0 < relative_error(run(model), expected) < 0.03
    assert len(calls) == 1 and attributes(vae) == before


MASKING_BY_NAME = ["deepseek_v32", "glm_moe_dsa"]


@pytest.mark.parametrize("name", [*MASKING_BY_NAME, *sample(sorted(CLASSES), 4)])
def test_an_architecture_changes_nothing_but_the_function_that_it_calls(name):
    """Nine tokens get torch's result. The first two models make their masks by the name of their attention."""
    inputs = prompts()
    try:
        expected = (model := build(name, CLASSES[name]))(**inputs).logits
        float8.set_attention(model, "fp8")
    except Exception as error:
        if name not in MASKING_BY_NAME:
            pytest.skip(f"it has no such attention, or does not run at this size: {error!r:.80}")
        raise
    assert torch.equal(model(**inputs).logits, expected)


class OwnAttention(torch.nn.Module):
    def forward(self, x, interrupts=False):
        if interrupts:
            raise KeyboardInterrupt
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)


def test_a_module_of_the_user_and_nothing_after_an_interrupt(calls):
    model, x = OwnAttention(), torch.randn(1, 1, 128, 64)
    float8.set_attention(model, "fp8")
    assert torch.equal(model(x), float8.scaled_dot_product_attention(x, x, x))
    with pytest.raises(KeyboardInterrupt):
        model(x, interrupts=True)
    OwnAttention()(x)
    assert len(calls) == 2


def test_attention_that_is_compiled_by_itself_has_to_be_set_first(calls):
    model, x = OwnAttention(), torch.randn(1, 1, 128, 64)
    with pytest.raises(ValueError, match="Call set_attention first"):
        float8.set_attention(torch.compile(model, backend="eager"), "fp8")
    float8.set_attention(model, "fp8")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for precision in "fp8", None:
        float8.set_attention(compiled, precision)
        compiled(x)
        assert len(calls) == 1


def test_a_wrapper_is_not_taken_for_the_attention_within_it():
    model, _ = made(wan)
    float8.set_attention(model, "fp8")
    wrapper = model.blocks[0].attn1 = torch.compile(attention := model.blocks[0].attn1, backend="eager")
    classes = type(wrapper), type(attention)
    float8.set_attention(model, "fp8")
    assert (type(wrapper), type(attention)) == classes


def test_attention_within_another_cannot_be_excluded_alone():
    model = OwnAttention()
    model.inner = OwnAttention()
    with pytest.raises(ValueError, match="cannot exclude inner alone"):
        float8.set_attention(model, "fp8", exclude=["inner"])


def test_it_reaches_layers_that_accelerate_has_offloaded(device, calls):
    model, run = made(llama, device)
    accelerate.cpu_offload(model, torch.device(device))
    float8.set_attention(model, "fp8")
    run(model)
    assert len(calls) == 2


def test_compare_measures_its_cost():
    reference, inputs = llama()
    float8.set_attention(model := copy.deepcopy(reference), "fp8")
    assert 0 < float8.compare(reference, model, [inputs]).kl < 1e-3


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_a_model_that_trains_gets_the_gradients_of_torch(checkpointing, calls):
    model, run = made(llama)
    if checkpointing:
        model.train().gradient_checkpointing_enable(checkpointing)

    @torch.enable_grad()
    def gradient():
        model.zero_grad()
        run(model).square().sum().backward()
        return model.model.layers[0].self_attn.k_proj.weight.grad

    expected = gradient()
    float8.set_attention(model, "fp8")
    assert torch.equal(gradient(), expected) and not calls


def test_inference_mode_is_not_taken_for_training(calls):
    model, run = made(llama)
    float8.set_attention(model, "fp8")
    with torch.inference_mode():
        run(model)
    assert calls


def test_another_backend_is_refused_with_advice_that_works(calls):
    model, run = made(llama)
    model.set_attn_implementation("eager")
    with pytest.raises(ValueError, match=r"no attention to change.*set_attn_implementation\('sdpa'\)"):
        float8.set_attention(model, "fp8")
    model.set_attn_implementation("sdpa")
    float8.set_attention(model, "fp8")
    model.set_attn_implementation("eager")
    run(model)
    assert not calls

    model, run = made(unet)
    model.set_default_attn_processor()
    with pytest.raises(ValueError, match="no attention to change"):
        float8.set_attention(model, "fp8")


@pytest.mark.parametrize(
    ("precision", "exclude", "error", "message"),
    [
        ("int8", [], ValueError, "must be 'fp8' or None"),
        ("fp8", "blocks.0", TypeError, "a list of globs"),
        ("fp8", ["block.0"], ValueError, "'block.0', which covers no attention module, such as 'blocks.1.attn2'"),
        ("fp8", ["blocks"], ValueError, "leaves no attention"),
    ],
)
def test_a_bad_call_changes_nothing(precision, exclude, error, message):
    model, _ = made(wan)
    float8.set_attention(model, "fp8")
    before = attributes(model)
    with pytest.raises(error, match=message):
        float8.set_attention(model, precision, exclude=exclude)
    assert attributes(model) == before
