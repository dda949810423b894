"""One layer's experts from routed tokens to summed outputs, through transformers' module, beside its "grouped_mm".

Run: python benchmarks/experts.py [--eager | --cpu] [--vllm] [model ...]

`--vllm` adds the Triton kernel of an installed vLLM, on the same block-scaled weights.
"""

import copy
import functools
import sys
import timeit

import torch
from timing import graph_time, print_header, print_machine, print_row, wall_time
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import float8
from float8.integrations import experts

# Experts, top-k, hidden size and each expert's width.
MODELS = {
    "Qwen3-30B-A3B": (128, 8, 2048, 768),
    "Mixtral-8x7B": (8, 2, 4096, 14336),
    "DeepSeek-V2-Lite": (64, 6, 2048, 1408),
    "Qwen3-Next-80B": (512, 10, 2048, 512),
}
TOKENS = (1, 16, 128, 512, 4096)


def layers(name, device):
    """In bf16, with row scales and with block scales."""
    count, top_k, hidden, width = MODELS[name]
    sizes = {"num_experts": count, "num_experts_per_tok": top_k, "hidden_size": hidden, "moe_intermediate_size": width}
    with torch.device(device):
        dense = Qwen3MoeExperts(Qwen3MoeConfig(experts_implementation="grouped_mm", **sizes)).bfloat16()
    for parameter in dense.parameters():
        parameter.normal_(0, 0.02)
    yield dense
    for granularity in "row", "block":
        float8.quantize_(layer := copy.deepcopy(dense), float8.Recipe(granularity))
        layer.config._experts_implementation = experts.NAME  # a whole model takes it by itself
        yield layer


def vllm_layer(layer):
    from vllm.model_executor.layers.fused_moe import fused_experts
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

    up, down = layer.gate_up_proj, layer.down_proj
    stacks, config = (up.qdata, down.qdata), fp8_w8a8_moe_quant_config(up.scale, down.scale, block_shape=[128, 128])
    return lambda x, ids, weights: fused_experts(x, *stacks, weights, ids, quant_config=config)


def routings(name, tokens, device="cuda"):
    """Enough of them that L2 never holds the next one's experts."""
    count, top_k, hidden, _ = MODELS[name]
    x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device=device)
    choices = [torch.rand(tokens, count, device=device).topk(top_k) for _ in range(max(2, 16 // tokens))]
    return [(x, ids, weights.softmax(-1).bfloat16()) for weights, ids in choices]


def in_a_graph(layer, inputs):
    return graph_time(lambda each: layer(*each), inputs, least_calls=4, replays=5)


def eagerly(layer, inputs):
    return wall_time(lambda: [layer(*each) for each in inputs], calls=4, rounds=5) / len(inputs)


def on_the_cpu(layer, inputs):
    return min(timeit.repeat(lambda: [layer(*each) for each in inputs], number=1, repeat=7)) / len(inputs) * 1e6


def main(arguments):
    device, token_counts = ("cpu", (1, 16)) if "--cpu" in arguments else ("cuda", TOKENS)
    time = on_the_cpu if device == "cpu" else eagerly if "--eager" in arguments else in_a_graph
    print(f"{torch.get_num_threads()} threads") if device == "cpu" else print_machine()
    others = ["Row scales", "Block scales"] + ["vLLM"] * ("--vllm" in arguments)
    columns = *(f"{each}, µs" for each in ("bf16", *others)), *(f"{each}, speed-up" for each in others)
    print_header(f"Experts {time.__name__.replace('_', ' ')}", "Model", "Tokens", *columns)
    for name in [word for word in arguments if word in MODELS] or MODELS:
        contenders = list(layers(name, device))
        if "--vllm" in arguments:
            contenders.append(vllm_layer(contenders[-1]))
        for tokens in token_counts:
            bf16, *times = map(functools.partial(time, inputs=routings(name, tokens, device)), contenders)
            print_row(name, tokens, *(f"{each:.1f}" for each in (bf16, *times)), *(bf16 / each for each in times))


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1:])
