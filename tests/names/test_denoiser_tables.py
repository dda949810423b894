"""Every table at its model's real size, with a number standing for each row. diffusers' converters are the judge."""

import inspect
import itertools

import diffusers
import pytest
import torch
from denoisers import original_layout
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

from float8.names.denoisers import DENOISERS

# For each class: the key by which ComfyUI detects it, and what its defaults leave open or out.
IMAGE_TO_VIDEO = {"image_dim": 1280, "added_kv_proj_dim": 5120}
HUNYUAN = "txt_in.individual_token_refiner.blocks.0.norm1.weight"
FLUX = "double_blocks.0.img_attn.norm.key_norm.scale"
JOY = "double_blocks.0.attn.img_attn_qkv.weight"
CASES = {
    "AceStepTransformer1DModel": ("decoder.layers.0.self_attn.q_proj.weight", {}),
    "AuraFlowTransformer2DModel": ("double_layers.0.attn.w1q.weight", {}),
    "ChromaTransformer2DModel": ("distilled_guidance_layer.norms.0.scale", {}),
    "ChronoEditTransformer3DModel": ("head.modulation", IMAGE_TO_VIDEO),
    "CogVideoXTransformer3DModel": ("blocks.0.norm1.linear.weight", {}),
    "CosmosTransformer3DModel": ("blocks.0.mlp.layer1.weight", {"extra_pos_embed_type": None}),
    "CosmosTransformer3DModel-1": ("blocks.block0.blocks.0.block.attn.to_q.0.weight", {}),
    "ErnieImageTransformer2DModel": ("layers.0.mlp.linear_fc2.weight", {}),
    "Flux2Transformer2DModel": ("double_stream_modulation_img.lin.weight", {}),
    "FluxTransformer2DModel": (FLUX, {"guidance_embeds": True}),
    "HiDreamImageTransformer2DModel": ("caption_projection.0.linear.weight", {"patch_size": 2, "caption_channels": [8, 8]}),
    "HunyuanDiT2DModel": ("mlp_t5.0.weight", {"in_channels": 4, "patch_size": 2}),
    "HunyuanImageTransformer2DModel": (HUNYUAN, {"text_embed_2_dim": 1472, "use_meanflow": True}),
    "HunyuanVideo15Transformer3DModel": ("vision_in.proj.0.weight", {}),
    "HunyuanVideoTransformer3DModel": (HUNYUAN, {}),
    "Ideogram46Transformer2DModel": ("layers.0.attention.qkv.weight", {}),
    "Ideogram4Transformer2DModel": ("layers.0.attention.qkv.weight", {}),
    "JoyImageEditPlusTransformer3DModel": (JOY, {}),
    "JoyImageEditTransformer3DModel": (JOY, {}),
    "Kandinsky5Transformer3DModel": ("visual_transformer_blocks.0.cross_attention.key_norm.weight", {}),
    "Kandinsky6Transformer3DModel": ("visual_blocks.0.audioT.feed_forward.in_layer.weight", {}),
    "Krea2Transformer2DModel": ("txtfusion.projector.weight", {}),
    "LTX2VideoTransformer3DModel": ("audio_adaln_single.linear.weight", {}),
    "LTXVideoTransformer3DModel": ("adaln_single.emb.timestep_embedder.linear_1.bias", {}),
    "LongCatImageTransformer2DModel": (FLUX.replace("scale", "weight"), {}),
    "Lumina2Transformer2DModel": ("noise_refiner.0.attention.k_norm.weight", {}),
    "MiniMaxH3Transformer3DModel": ("video_patch_proj.weight", {}),
    "MiniMaxMusic3Transformer1DModel": ("diffusion_transformer.transformer.layers.0.self_attn.to_qkv.weight", {}),
    "MochiTransformer3DModel": ("t5_yproj.weight", {"num_layers": 48}),
    "OvisImageTransformer2DModel": ("double_blocks.0.img_mlp.gate_proj.weight", {}),
    "PixArtTransformer2DModel": ("t_block.1.weight", {"caption_channels": 4096}),
    "QwenImage21Transformer2DModel": ("transformer_blocks.0.img_mlp.gate_up.weight", {}),
    "QwenImageTransformer2DModel": ("txt_norm.weight", {}),
    "SD3Transformer2DModel": ("joint_blocks.0.context_block.attn.qkv.weight", {"dual_attention_layers": (0,), "qk_norm": "rms_norm"}),
    "SkyReelsV2Transformer3DModel": ("head.modulation", {}),
    "StableAudio3DiTModel": ("model.model.transformer.layers.0.ff.ff.0.proj.weight", {}),
    "StableAudioDiTModel": ("transformer.layers.0.self_attn.to_qkv.weight", {}),
    "StableCascadeUNet": ("clip_mapper.weight", {"down_num_layers_per_block": (1, 1), "up_num_layers_per_block": (1, 1)}),
    "UNet2DConditionModel": ("input_blocks.0.0.weight", {"class_embed_type": "timestep"}),
    "UNetSpatioTemporalConditionModel": ("input_blocks.1.1.time_stack.0.attn1.to_q.weight", {}),
    "WanAnimate2Transformer3DModel": ("head.modulation", {}),
    "WanAnimateTransformer3DModel": ("face_adapter.fuser_blocks.0.k_norm.weight", {"inject_face_latents_blocks": 1}),
    "WanTransformer3DModel": ("head.modulation", IMAGE_TO_VIDEO),
    "WanVACETransformer3DModel": ("vace_patch_embedding.weight", {"vace_layers": [0, 1]}),
    "ZImageTransformer2DModel": ("noise_refiner.0.attention.k_norm.weight", {}),
}  # fmt: skip
# diffusers' converters look for these.
PREFIXES = {"UNet2DConditionModel": "model.diffusion_model.", "CosmosTransformer3DModel-1": "net."}
# Their converters know only a spelling that is read here, and not the one that is written for ComfyUI.
OTHER_SPELLING = ("HunyuanVideoTransformer3DModel", "StableCascadeUNet")


class KeepsKeys(dict):
    """Cosmos' converter looks for the first generation's keys only after it has taken all keys out."""

    pop = dict.get


def numbered_rows(model):
    starts = itertools.count(step=10**6)
    shapes = {key: each.shape if "scale_shift" in key else each.shape[:1] for key, each in model.state_dict().items()}
    return {key: torch.arange(shape.numel()).view(shape) + next(starts) for key, shape in shapes.items()}


def test_every_table_has_a_case():
    assert {case.partition("-")[0] for case in CASES} == DENOISERS.keys()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("case", CASES)
def test_a_table(case):
    name, (sign, options) = case.partition("-")[0], CASES[case]
    if not (cls := getattr(diffusers, name, None)):
        pytest.skip("this release of diffusers does not have it")
    depths = {"num_layers", "num_single_layers", "n_layers"} & inspect.signature(cls.__init__).parameters.keys()
    with torch.device("meta"):
        model = cls(**dict.fromkeys(depths, 2) | options)
    state = numbered_rows(model)
    original = original_layout(model, state)
    assert sign in original
    assert sum(map(torch.numel, original.values())) == sum(map(torch.numel, state.values()))
    if name not in SINGLE_FILE_LOADABLE_CLASSES:
        return

    original = original_layout(model, state, every_spelling=name in OTHER_SPELLING)
    prefixed = {PREFIXES.get(case, "") + key: value for key, value in original.items()}
    convert = SINGLE_FILE_LOADABLE_CLASSES[name]["checkpoint_mapping_fn"]
    converted = convert(checkpoint=KeepsKeys(prefixed) if "Cosmos" in name else prefixed, config=model.config)
    if name in OTHER_SPELLING:
        converted = {key: value for key, value in converted.items() if key in state}
    torch.testing.assert_close(converted, state, rtol=0, atol=0)
