"""Other tools' settings. Each is read by its format, is listed here as harmless, or is refused."""

import re
from typing import Any

from float8.checkpoint.formats.base import RawCheckpoint
from float8.metadata import CheckpointError, refuse_unknown

_HARMLESS = {
    # Who wrote the file.
    *("quant_method", "version", "producer", "provider", "global_compression_ratio"),
    # Which layers are fp8, and in what dtypes and shapes, which the tensors themselves show.
    *("ignore", "ignored_layers", "exclude", "exclude_modules", "modules_to_not_convert", "modules_to_convert"),
    *("fmt", "expert_dtype", "scale_fmt", "scale_dtype", "scale_format", "scale_type"),
    *("zp_dtype", "zero_point_type", "quantize_kv_a"),
    *("weight_per_tensor", "act_per_tensor", "is_checkpoint_fp8_serialized", "use_ue8m0_for_qscales"),
    # How the stored values were chosen.
    *("observer", "observer_kwargs", "observer_cls", "round_method", "scale_calculation_mode", "scaling_mode"),
    *("weight_merge_groups", "hp_value_lb", "hp_value_ub", "enable_buffer_reuse", "max_input_numel"),
    # Rounding of the cache, of attention or of outputs. Without it the result is only more exact.
    *("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quant_config", "kv_cache_group", "kv_cache_post_rope"),
    *("min_kv_scale", "softmax_quant_spec", "output_activations", "output_tensors"),
    # How another library is to run it.
    *("dequantize", "run_compressed", "use_optimized_inference", "packed_modules_mapping", "quant_mode"),
    *("target_device", "mm_config", "kernel_preference", "gemm_kernel_choice"),
}
_TRAINING_NOTES = ("ss_", "modelspec.")
_ABOUT_STORAGE = re.compile(r"rotat|convrot|hadamard|smooth|swizzl|transpos|zero_point|(block|group)_?size", re.I)


def check_settings(fields: Any, *understood: str) -> None:
    refuse_unknown(fields, {*understood, *_HARMLESS})


def check_headers(raw: RawCheckpoint) -> None:
    """Refuses a header's unknown keys about how the weights are stored. The rest is free text about the model."""
    for file, metadata in raw.distinct_metadata():
        for key, text in metadata.items():
            if key in raw.claimed_metadata or key.startswith(_TRAINING_NOTES) or text.lower() in ("", "false", "none"):
                continue
            if _ABOUT_STORAGE.search(key) or ("quant" in key.lower() and text.lstrip().startswith("{")):
                raise CheckpointError(f"its header has the unknown key {key!r}, which may change the result", file)
