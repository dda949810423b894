"""What servers call a language model's layers, where transformers does not know it."""

import re

ONE_EXPERT = re.compile(r"(?P<experts>.+\.experts)\.(?P<index>\d+)\.(?P<projection>\w+)\.weight")
# Each stack of experts, and the layers of one expert that it joins.
PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
STACK = re.compile(rf".+\.experts\.({'|'.join(PROJECTIONS)})")
# vLLM builds these parts of an encoder's or a classifier's head as plain layers, and refuses a scale for them.
PLAIN_LAYER = re.compile(
    r"(.+\.)?(pooler\.dense|classifier(\.dense|\.out_proj)?|score"
    r"|(lm_)?head\.dense|predictions\.transform\.dense)\.weight"
)
# Siblings that servers join into one layer, in their order, and SGLang's name for that layer.
FUSED = {
    ("q_proj", "k_proj", "v_proj"): "qkv_proj",
    ("query", "key", "value"): "qkv_proj",
    ("gate_proj", "up_proj"): "gate_up_proj",
    ("w1", "w3"): "gate_up_proj",
    ("q_a_proj", "kv_a_proj_with_mqa"): "fused_qkv_a_proj_with_mqa",
    ("in_proj_qkv", "in_proj_z"): "in_proj_qkvz",
    ("in_proj_b", "in_proj_a"): "in_proj_ba",
}
