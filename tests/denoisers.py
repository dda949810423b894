"""Tiny diffusers models and pipelines, and the ways to offload them."""

import contextlib
from unittest import mock

import accelerate
import diffusers
import torch
import transformers
from diffusers.hooks import group_offloading
from torch import nn

import float8
from float8.names.denoisers import architecture_of

WEIGHTS_ONLY = float8.Recipe(activations="none")  # on a GPU too, so that dequantized weights give the same outputs
_FLUX = {"in_channels": 16, "attention_head_dim": 16, "num_attention_heads": 4, "joint_attention_dim": 32}
_SDXL = {"addition_embed_type": "text_time", "addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 80}

DENOISERS = {
    "flux": lambda: diffusers.FluxTransformer2DModel(
        num_layers=2, num_single_layers=1, pooled_projection_dim=32, axes_dims_rope=(4, 4, 8), **_FLUX
    ),
    "flux2": lambda: diffusers.Flux2Transformer2DModel(
        num_layers=2, num_single_layers=1, axes_dims_rope=(4, 4, 4, 4), timestep_guidance_channels=32, **_FLUX
    ),
    "qwen": lambda: diffusers.QwenImageTransformer2DModel(num_layers=2, axes_dims_rope=(4, 4, 8), **_FLUX),
    "sd3": lambda: diffusers.SD3Transformer2DModel(
        num_layers=2,
        caption_projection_dim=64,
        pooled_projection_dim=32,
        pos_embed_max_size=8,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
        **_FLUX,
    ),
    "wan": lambda: diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=24,
        text_dim=32,
        freq_dim=32,
        ffn_dim=64,
        num_layers=2,
        image_dim=16,
        added_kv_proj_dim=48,
    ),
    "ltx": lambda: diffusers.LTXVideoTransformer3DModel(
        16, 16, num_attention_heads=2, attention_head_dim=16, cross_attention_dim=32, num_layers=2, caption_channels=32
    ),
    "sdxl": lambda: diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32, 64),
        layers_per_block=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
        use_linear_projection=True,
        **_SDXL,
    ),
}


def fp8_flux(recipe=WEIGHTS_ONLY):
    """The same one each time."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = DENOISERS["flux"]().eval()
    float8.quantize_(model, recipe)
    return model


@torch.no_grad()
def run_flux(model, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    shapes = (1, 4, 16), (1, 3, 32), (1, 32), (1,), (4, 3), (3, 3)
    return model(*(torch.randn(shape, generator=generator).to(device, model.dtype) for shape in shapes)).sample.cpu()


def flux_pipeline():
    """With text encoders and a VAE, but no tokenizers."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    clip = transformers.CLIPTextModel(
        transformers.CLIPTextConfig(vocab_size=50, bos_token_id=0, eos_token_id=1, **sizes)
    )
    t5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=50, d_model=32, d_kv=16, d_ff=512, num_layers=1))
    vae = diffusers.AutoencoderKL(block_out_channels=(32,), latent_channels=4, shift_factor=0.1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler, vae.eval(), clip.eval(), None, t5.eval(), None, DENOISERS["flux"]().eval())


def original_layout(model, state=None, every_spelling=False):
    """The model's state dict under its original names. Tests check this against diffusers' own converters."""
    state = state or model.state_dict()
    if not (architecture := architecture_of(model, state)):
        return state
    result = {}
    for key, link in (architecture.all_links if every_spelling else architecture.links)(state).items():
        joined = torch.cat([state[name] for name in link.names])
        joined = link.in_file_order(joined)
        result[key] = joined.reshape(link.shape or joined.shape).chunk(link.parts)[link.part]
    return result


def random_lora(model, prefix="", rank=4):
    """For every Linear."""
    lora = {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            lora[f"{prefix}{name}.lora_A.weight"] = torch.randn(rank, layer.in_features) / 20
            lora[f"{prefix}{name}.lora_B.weight"] = torch.randn(layer.out_features, rank) / 20
    return lora


@contextlib.contextmanager
def streams_on_the_cpu():
    """diffusers' own hooks then take their streamed path. Pinning copies, as it does with a GPU."""
    with (
        mock.patch.object(group_offloading, "TorchDeviceBackend", mock.MagicMock()),
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor.clone()),
        mock.patch.object(torch.Tensor, "is_pinned", lambda tensor: True),
    ):
        yield


def _groups(model, device, use_stream=False, **options):
    options = {"offload_type": "block_level", "num_blocks_per_group": 1, "low_cpu_mem_usage": False} | options
    if not (use_stream and device == "cpu"):
        return model.enable_group_offload(torch.device(device), use_stream=use_stream, **options)
    options["offload_type"], cpu = group_offloading.GroupOffloadingType(options["offload_type"]), torch.device("cpu")
    config = group_offloading.GroupOffloadingConfig(
        cpu, cpu, non_blocking=False, record_stream=False, stream=mock.Mock(), **options
    )
    return group_offloading._apply_group_offloading(model, config)


def _mapped(model, folder):
    """The same model, with weights that are mapped from a file."""
    float8.save(model.state_dict(), folder)
    model.load_state_dict(float8.load(folder, mmap=True), assign=True)
    return model


def offload_dense_to_disk(model, device, folder, use_stream=False):
    """diffusers' own way, which takes no fp8 weights."""
    return _groups(model, device, use_stream, offload_to_disk_path=str(folder))


# Each takes a model, a device and a folder. On the CPU, those with a stream need `streams_on_the_cpu`.
OFFLOADS = {
    "resident": lambda model, device, folder: model.to(device),
    "model": lambda model, device, folder: accelerate.cpu_offload_with_hook(model, torch.device(device)),
    "sequential": lambda model, device, folder: accelerate.cpu_offload(model, torch.device(device)),
    "blocks": lambda model, device, folder: _groups(model, device, num_blocks_per_group=2),
    "leaves": lambda model, device, folder: _groups(model, device, offload_type="leaf_level"),
    "streamed blocks": lambda model, device, folder, **options: _groups(model, device, True, **options),
    "streamed leaves": lambda model, device, folder: _groups(model, device, True, offload_type="leaf_level"),
    "disk": lambda model, device, folder: accelerate.cpu_offload(_mapped(model, folder), torch.device(device)),
    "streamed disk": lambda model, device, folder: _groups(
        _mapped(model, folder), device, True, low_cpu_mem_usage=True
    ),
}
