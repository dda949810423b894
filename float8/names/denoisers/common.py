"""The parts that many denoisers have in common."""

import itertools
from collections.abc import Collection

QKV, ADDED_QKV = "attn.to_q attn.to_k attn.to_v", "attn.add_q_proj attn.add_k_proj attn.add_v_proj"
TWO_LAYERS = {"linear_1": "0", "linear_2": "2"}
IN_AND_OUT = {"linear_1": "in_layer", "linear_2": "out_layer"}
FC = {"net.0.proj": "fc1", "net.2": "fc2"}
QK_NORMS = {"norm_q": "q_norm", "norm_k": "k_norm"}
NUMBERED_MLP = {"net.0.proj": "0", "net.2": "2", "linear_in": "0", "linear_out": "2"}
FINAL_LAYER = {"proj_out": "final_layer.linear", "norm_out.linear": "final_layer.adaLN_modulation.1"}
LAST_MODULATION = ("norm_out.linear",)  # The original gives its shift first, and diffusers its scale.


def is_module(name: str, keys: Collection[str]) -> bool:
    return any(key.startswith(f"{name}.") for key in keys)


def numbered(module: str, keys: Collection[str]) -> list[str]:
    return list(itertools.takewhile(lambda name: is_module(name, keys), (f"{module}.{i}" for i in itertools.count())))
