"""A Flux transformer and a Stable Diffusion UNet, tiny, inside their pipelines."""

import copy

import pytest
import torch
from architectures import dequantized
from denoisers import DENOISERS, WEIGHTS_ONLY, fp8_flux, run_flux
from support import assert_equal, assert_same_storage, kept_share, relative_error

import float8
from float8 import Float8Tensor

diffusers = pytest.importorskip("diffusers")


def flux():
    transformer = DENOISERS["flux"]()
    absent = dict.fromkeys(("vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"))
    return diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), transformer=transformer.eval(), **absent)


def stable_diffusion():
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
    )
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    scheduler = diffusers.DDIMScheduler(clip_sample=False, steps_offset=1)
    return diffusers.StableDiffusionPipeline(
        unet=unet.eval(), scheduler=scheduler, requires_safety_checker=False, **absent
    )


@pytest.fixture(params=[flux, stable_diffusion])
def pipeline(request):
    return request.param()


def part_of(pipeline):
    return "unet" if "unet" in pipeline.components else "transformer"


def model_of(pipeline):
    return getattr(pipeline, part_of(pipeline))


def latents(pipeline, model=None):
    if model is not None:
        pipeline = type(pipeline)(**pipeline.components | {part_of(pipeline): model})
    pipeline.set_progress_bar_config(disable=True)
    generator, device = torch.Generator().manual_seed(1), pipeline._execution_device
    inputs = {"prompt_embeds": torch.randn(1, 5, 32, generator=generator).to(device), "height": 64, "width": 64}
    if part_of(pipeline) == "transformer":
        inputs["pooled_prompt_embeds"] = torch.randn(1, 32, generator=generator).to(device)
    return pipeline(**inputs, num_inference_steps=2, guidance_scale=1, generator=generator, output_type="latent").images


def fp8_weights(model):
    parameters = model.named_parameters()
    return {name.replace(".base_layer", ""): w for name, w in parameters if isinstance(w, Float8Tensor)}


def assert_same_weights(actual, expected):
    assert fp8_weights(actual).keys() == fp8_weights(expected).keys() != set()
    for name, w in fp8_weights(actual).items():
        assert_same_storage(w, fp8_weights(expected)[name])


@pytest.mark.parametrize("convolutions", [False, True])
def test_quantize(pipeline, device, convolutions):
    original, model = latents(pipeline.to(device)), model_of(pipeline)
    report = float8.quantize_(model, WEIGHTS_ONLY, convolutions=convolutions)
    if convolutions or part_of(pipeline) == "transformer":
        assert report.bytes_after < 0.35 * report.bytes_before
    assert 0 < relative_error(latents(pipeline), original) < 0.05
    assert relative_error(latents(pipeline), latents(pipeline, dequantized(model))) < 2e-3


def test_compile(pipeline, fresh_compiler):
    float8.quantize_(model := model_of(pipeline), convolutions=True)
    expected = latents(pipeline)
    model.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(latents(pipeline), expected, rtol=1e-4, atol=1e-4)


def test_save_and_load(pipeline, tmp_path):
    float8.quantize_(model := model_of(pipeline), convolutions=True)
    float8.save(model, tmp_path)
    loaded = float8.from_pretrained(tmp_path)
    assert type(loaded) is type(model) and not loaded.training
    assert_same_weights(loaded, model)
    assert_equal(latents(pipeline, loaded), latents(pipeline))


def test_load_and_fuse_a_lora(pipeline, device):
    float8.quantize_(model := model_of(pipeline.to(device)), WEIGHTS_ONLY, convolutions=True)
    base, before = copy.deepcopy(model), latents(pipeline)
    lora, updates = {}, {}
    for name, w in fp8_weights(model).items():
        if name.endswith(("to_q.weight", "to_v.weight", "conv1.weight")):
            layer = f"{part_of(pipeline)}.{name.removesuffix('.weight')}"
            down, up = torch.randn(4, *w.shape[1:]) / 20, torch.randn(len(w), 4, *[1] * (w.ndim - 2)) / 10
            lora |= {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
            updates[name] = (up.flatten(1) @ down.flatten(1)).view(w.shape).to(device)
    expected = dequantized(model)
    for name, update in updates.items():
        expected.get_parameter(name).data += update

    pipeline.load_lora_weights(lora)
    assert_same_weights(model, base)
    assert relative_error(latents(pipeline) - before, latents(pipeline, expected) - before) < 0.05

    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    assert fp8_weights(model).keys() == fp8_weights(base).keys()
    changes = [model.get_parameter(name).dequantize() - base.get_parameter(name).dequantize() for name in updates]
    flat = [torch.cat([each.flatten() for each in tensors]) for tensors in (changes, updates.values())]
    assert kept_share(*flat) == pytest.approx(1, abs=0.02)
    assert relative_error(latents(pipeline), latents(pipeline, expected)) < 0.05


OFFLOADS = {
    "model": lambda pipeline, device: pipeline.enable_model_cpu_offload(device=device),
    "sequential": lambda pipeline, device: pipeline.enable_sequential_cpu_offload(device=device),
    "blocks": lambda pipeline, device: model_of(pipeline).enable_group_offload(device, num_blocks_per_group=1),
    "leaves": lambda pipeline, device: model_of(pipeline).enable_group_offload(device, offload_type="leaf_level"),
    "stream": lambda pipeline, device: model_of(pipeline).enable_group_offload(
        device, offload_type="leaf_level", use_stream=True, record_stream=True
    ),
}


@pytest.mark.parametrize("offload", OFFLOADS)
def test_offload(pipeline, device, offload):
    if device == "cpu" and offload in ("sequential", "stream"):
        pytest.skip("diffusers can do this only with an accelerator")
    float8.quantize_(model := model_of(pipeline), convolutions=True)
    resident = copy.deepcopy(model).to(device)
    expected = latents(pipeline, resident)
    OFFLOADS[offload](pipeline, torch.device(device))
    for _ in range(2):
        torch.testing.assert_close(latents(pipeline), expected, rtol=1e-3, atol=1e-3)
    assert fp8_weights(model).keys() == fp8_weights(resident).keys()
    assert {w.qdata.device.type for w in fp8_weights(model).values()} == {"meta" if offload == "sequential" else "cpu"}


def reasons_for_dense(model, **options):
    weights = float8.quantize_(model, **options).weights
    return {each.name.removesuffix(".weight"): each.skipped for each in weights if each.skipped}


def test_the_layers_that_stay_dense_at_full_size():
    with torch.device("meta"):
        flux, wan = diffusers.FluxTransformer2DModel(), diffusers.WanTransformer3DModel()
    assert reasons_for_dense(flux) == {"norm_out.linear": "final layer", "proj_out": "output head"}
    assert {name: why for name, why in reasons_for_dense(wan).items() if "embedder" in name} == {
        **{f"condition_embedder.time_embedder.linear_{i}": "diffusers keeps it in float32" for i in (1, 2)},
        **{
            f"condition_embedder.{name}": "diffusers marks it as sensitive, and it is small"
            for name in ("time_proj", "text_embedder.linear_1", "text_embedder.linear_2")
        },
    }
    assert "norm_out.linear" not in reasons_for_dense(DENOISERS["flux"](), overrides={"norm_out.linear": WEIGHTS_ONLY})
    assert reasons_for_dense(DENOISERS["sdxl"](), convolutions=True) == {"conv_out": "final layer"}


@pytest.mark.parametrize("family", ["flux", "flux2", "sd3", "wan", "ltx", "sdxl"])
def test_fused_projections_are_the_same_fp8_bytes(family, device):
    float8.quantize_(model := DENOISERS[family]().to(device))
    model.fuse_qkv_projections()
    fused = [each for each in model.modules() if hasattr(each, "to_qkv")]
    for attention in fused:
        parts = [attention.to_q.weight, attention.to_k.weight, attention.to_v.weight]
        assert_same_storage(attention.to_qkv.weight, torch.cat(parts))
    assert fused and all(isinstance(w, Float8Tensor) for name, w in model.named_parameters() if "kv.weight" in name)


def test_layerwise_casting_leaves_fp8_weights_alone(device):
    model, cast = (fp8_flux().to(device) for _ in range(2))
    addresses = [w.qdata.data_ptr() for w in fp8_weights(cast).values()]
    cast.enable_layerwise_casting()
    assert relative_error(run_flux(cast, device), run_flux(model, device)) < 0.05  # it does round the biases
    assert [w.qdata.data_ptr() for w in fp8_weights(cast).values()] == addresses
    assert_same_weights(cast, model)
    float8.set_loras(cast, {"context_embedder.diff_b": torch.ones(64)})
    assert (cast.context_embedder.bias.float() - model.context_embedder.bias).mean().item() == pytest.approx(
        1, abs=0.03
    )
    assert type(cast.context_embedder.weight.to(torch.float8_e4m3fn)) is torch.Tensor
