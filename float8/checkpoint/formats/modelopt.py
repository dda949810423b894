"""NVIDIA's ModelOpt. Its settings are in config.json or, from older releases, only in hf_quant_config.json."""

from float8.checkpoint.formats import scales
from float8.checkpoint.formats.scale_keys import Parts, Stored, pair, refuse_other_schemes
from float8.checkpoint.lazy_tensors import Entry
from float8.model.metadata import blame, get, sizes

SIDE_FILE = "hf_quant_config.json"


def read(stored: Stored) -> dict[str, Entry]:
    refuse_other_schemes(stored.tensors)
    config = stored.quantization

    def build(parts: Parts) -> Entry:
        with blame(stored.config_file, parts.name):
            settings = get(get(config, "quantized_layers", dict, {}), parts.layer, dict, config)
            (size,) = sizes([get(settings, "group_size", int, 128)], "group_size")
            schemes = {
                "FP8": (scales.TENSOR, "static"),
                "FP8_PER_CHANNEL_PER_TOKEN": (scales.ROW, "auto"),
                "FP8_PB_WO": ((size, size), "none"),
                "MXFP8": (scales.MX, "auto"),
            }
            if (algorithm := get(settings, "quant_algo", str).upper()) not in schemes:
                raise ValueError(f"quant_algo {algorithm} is not one of {', '.join(schemes)}")
        return parts.weight(*schemes[algorithm])

    return pair(stored, build)
