"""Wan, and the denoisers that took its names."""

from collections.abc import Collection, Mapping
from typing import Any

from float8.names.denoisers.common import QK_NORMS, TWO_LAYERS, numbered
from float8.names.tables import Architecture, Architectures, within

_WAN_ATTENTION = {"to_*": "*", "to_out.0": "o", "add_*_proj": "*_img", "norm_added_k": "norm_k_img"}
_WAN_BLOCK = {
    **within("attn1", "self_attn", _WAN_ATTENTION),
    **within("attn2", "cross_attn", _WAN_ATTENTION),
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "norm2": "norm3",
    "scale_shift_table": "modulation",
}
_WAN_IMAGE_EMBEDDER = {"norm1": "proj.0", "ff.net.0.proj": "proj.1", "ff.net.2": "proj.3", "norm2": "proj.4"}
_WAN = {
    "proj_out": "head.head",
    "scale_shift_table": "head.modulation",
    "condition_embedder.time_proj": "time_projection.1",
    **within("condition_embedder.time_embedder", "time_embedding", TWO_LAYERS),
    **within("condition_embedder.text_embedder", "text_embedding", TWO_LAYERS),
    **within("condition_embedder.image_embedder", "img_emb", _WAN_IMAGE_EMBEDDER | {"pos_embed": "emb_pos"}),
    **within("blocks.*", "blocks.*", _WAN_BLOCK),
    **within("vace_blocks.*", "vace_blocks.*", _WAN_BLOCK | {"proj_in": "before_proj", "proj_out": "after_proj"}),
}
_FACE_ADAPTER = {"to_q": "linear1_q", "to_k to_v": "linear1_kv", "to_out": "linear2", **QK_NORMS}
_MOTION_BLOCK = {"conv1": "conv1.0", "conv1.act_fn": "conv1.1", "conv2": "conv2.1", "conv2.act_fn": "conv2.2"}
_MOTION_BLOCK |= {"conv_skip": "skip.1"}


def _wan_animate(keys: Collection[str], config: Mapping[str, Any]) -> Architecture:
    """The original motion encoder numbers its convolutions straight through."""
    blocks, convolutions = numbered("motion_encoder.res_blocks", keys), "motion_encoder.enc.net_app.convs"
    table = _WAN | {
        **within("face_adapter.*", "face_adapter.fuser_blocks.*", _FACE_ADAPTER),
        "face_encoder.conv*": "face_encoder.conv*.conv",
        "motion_encoder.motion_synthesis_weight": "motion_encoder.dec.direction.weight",
        "motion_encoder.motion_network": "motion_encoder.enc.fc",
        "motion_encoder.conv_in": f"{convolutions}.0.0",
        "motion_encoder.conv_in.act_fn": f"{convolutions}.0.1",
        "motion_encoder.conv_out": f"{convolutions}.{len(blocks) + 1}",
    }
    for number, block in enumerate(blocks, 1):
        table |= within(block, f"{convolutions}.{number}", _MOTION_BLOCK)
    shapes = dict.fromkeys(("motion_encoder.conv_in.act_fn", "motion_encoder.res_blocks.*.*.act_fn"), (1, -1, 1, 1))
    return Architecture(table, shapes=shapes, unused=(f"{convolutions}.*.*.0.kernel",))


_WAN_ANIMATE2 = within("blocks.*.*_attn", "blocks.*.*_attn", _WAN_ATTENTION)
_WAN_ANIMATE2_RELEASE = {
    "blocks.*": "blocks.*.block",
    **within("blocks.*.*_attn", "blocks.*.block.*_attn", _WAN_ATTENTION),
}


ARCHITECTURES: Architectures = {
    "ChronoEditTransformer3DModel": Architecture(_WAN),
    "SkyReelsV2Transformer3DModel": Architecture(_WAN),
    "WanAnimate2Transformer3DModel": Architecture(
        _WAN_ANIMATE2, (_WAN_ANIMATE2_RELEASE,), comfyui_config={"model_type": "animate2"}
    ),
    "WanAnimateTransformer3DModel": _wan_animate,
    "WanTransformer3DModel": Architecture(_WAN),
    "WanVACETransformer3DModel": Architecture(_WAN),
}
