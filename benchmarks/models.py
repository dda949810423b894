"""Whole models on a GPU, with random weights, beside bf16 and torchao.

Run: python benchmarks/models.py {llama,generate,diffusion} [contender ...] [--layers N]
"""

import argparse
import functools
import gc
import statistics

import torch
import torch.nn.functional as F
from diffusion import Denoiser, lora_for, sample
from timing import print_header, print_machine, print_row, wall_time
from torch import nn

import float8

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
CACHE_LENGTH, NEW_TOKENS = 256, 16
PASSES = {"decode, batch 1": (1, 1), "decode, batch 16": (16, 1), "prefill of 4096": (1, 4096)}


def torchao(weight_only):
    def quantize_(model):
        from torchao import quantization as ao

        row = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow())
        config = ao.Float8WeightOnlyConfig() if weight_only else row
        ao.quantize_(model, config, lambda module, name: isinstance(module, nn.Linear) and name != "lm_head")

    return quantize_


CONTENDERS = {
    "bf16": lambda model: None,
    "float8": float8.quantize_,
    "float8-fast": lambda model: float8.quantize_(model, float8.Recipe(fast_accumulation=True)),
    "torchao-row": torchao(weight_only=False),
    "torchao-weight-only": torchao(weight_only=True),
}


def built(make, contender):
    gc.collect()
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = make().eval().requires_grad_(False)
    torch.set_default_dtype(torch.float32)
    CONTENDERS[contender](model)
    return model


def measured(function, **repeats):
    """Milliseconds per call, and the peak of GPU memory once it is warm."""
    function()
    torch.cuda.reset_peak_memory_stats()
    milliseconds = wall_time(function, **repeats) / 1000
    return f"{milliseconds:.2f} ms, {torch.cuda.max_memory_allocated() / 1e9:.1f} GB"


def in_turns(functions, calls=1):
    """Each function's milliseconds in nine rounds.

    They take turns because the host's speed changes within a process, and so does the GPU's pause between kernels.
    """
    rounds = [[wall_time(function, calls, rounds=1) / 1000 for function in functions] for _ in range(9)]
    return list(zip(*rounds, strict=True))


def replayed(function):
    """The function as one CUDA graph."""
    with torch.cuda.stream(torch.cuda.Stream()):
        function()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return lambda inputs=function: graph.replay()  # a graph does not keep its inputs alive


class CachedLayer(nn.Module):
    """A decoder layer with a fixed cache of its own. All layers then look alike, so they share one compilation."""

    def __init__(self, layer, batch):
        super().__init__()
        self.layer = layer
        shape = (batch, LLAMA_3_8B["num_key_value_heads"], CACHE_LENGTH, layer.self_attn.head_dim)
        self.keys, self.values = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(2))
        self.position = torch.tensor([CACHE_LENGTH - 1], device="cuda")
        layer.self_attn.layer_idx = 0

    def update(self, keys, values, *args, **kwargs):
        return self.keys.index_copy_(2, self.position, keys), self.values.index_copy_(2, self.position, values)

    def forward(self, hidden, position_embeddings):
        return self.layer(hidden, position_embeddings=position_embeddings, past_key_values=self)


def llama_pass(model, batch, length):
    """From tokens to the last position's logits: a step of decoding if `length` is 1, and otherwise a prefill."""
    layers = [CachedLayer(layer, batch) if length == 1 else layer for layer in model.model.layers]

    @torch.compile(fullgraph=True, dynamic=False)
    def run(layer, hidden, rotation):
        return layer(hidden, position_embeddings=rotation)

    tokens = torch.randint(LLAMA_3_8B["vocab_size"], (batch, length), device="cuda")
    rotation = model.model.rotary_emb(model.model.embed_tokens(tokens), torch.arange(length, device="cuda")[None])

    def forward():
        hidden = model.model.embed_tokens(tokens)
        for layer in layers:
            hidden = run(layer, hidden, rotation)
        return model.lm_head(model.model.norm(hidden[:, -1]))

    return replayed(forward)


def llama_of(contender, layers):
    from transformers import LlamaConfig, LlamaForCausalLM

    return built(lambda: LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **LLAMA_3_8B)), contender)


def llama(contenders, layers):
    graphs, gigabytes = [], []
    for contender in contenders:
        held_by_others = torch.cuda.memory_allocated()
        model = llama_of(contender, layers)
        graphs.append([llama_pass(model, *shape) for shape in PASSES.values()])
        gigabytes.append((torch.cuda.max_memory_allocated() - held_by_others) / 1e9)
    columns = [map(statistics.median, in_turns(column, calls=3)) for column in zip(*graphs, strict=True)]
    print_header(f"Llama-3-8B, {layers} layers, in ms", "", *PASSES, "GB at the peak of the last")
    for row in zip(contenders, *columns, gigabytes, strict=True):
        print_row(*row)


def generate(contenders, layers):
    print_header(f"Eager generate of {NEW_TOKENS} tokens, {layers} layers", "", "ms, median", "ms, best")
    prompt = torch.randint(1000, (1, 16), device="cuda")
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    runs = [functools.partial(llama_of(contender, layers).generate, prompt, **options) for contender in contenders]
    for contender, times in zip(contenders, in_turns(runs), strict=True):
        print_row(contender, statistics.median(times), min(times))


def offloaded_step(model, noise):
    """One step in which each block comes from pinned memory and gets its LoRA as it arrives."""
    stored = [{name: p.cpu().pin_memory() for name, p in block.named_parameters()} for block in model.blocks]
    loras = [lora_for(block) for block in model.blocks]
    block, model.blocks = model.blocks[0], None

    def loaded(name, parameter, lora):
        w = parameter.cuda(non_blocking=True)
        if name not in lora:
            return w
        return (
            float8.merge_lora(w, [lora[name]], seed=0)
            if isinstance(w, float8.Float8Tensor)
            else w.addmm_(*lora[name][:2], alpha=lora[name][2])
        )

    def step():
        x, condition = noise, model.condition(1.0)
        for parameters, lora in zip(stored, loras, strict=True):
            block.load_state_dict({name: loaded(name, p, lora) for name, p in parameters.items()}, assign=True)
            x = block.requires_grad_(False)(x, condition)
        return x

    return step


def diffusion(contenders, layers):
    columns = ("50 steps", "cosine to bf16", "repeats its bytes", "an offloaded step with a LoRA")
    print_header(f"A diffusion transformer of Flux's width, {layers} blocks, 4096 tokens", "", *columns)
    noise, expected = torch.randn(1, 4096, Denoiser.WIDTH, dtype=torch.bfloat16, device="cuda"), None
    for contender in contenders:
        torch.compiler.reset()
        model = built(lambda: Denoiser(layers), contender)
        for block in model.blocks:
            block.compile(fullgraph=True, dynamic=False)
        results = []
        time = measured(lambda model=model, results=results: results.append(sample(model, noise).cpu()), rounds=1)
        expected = results[0] if contender == "bf16" else expected
        cosine = (
            ""
            if expected is None
            else f"{F.cosine_similarity(results[0].double().flatten(), expected.double().flatten(), 0):.5f}"
        )
        offloaded = measured(offloaded_step(model, noise), rounds=3) if contender in ("bf16", "float8") else "not run"
        print_row(contender, time, cosine, "yes" if torch.equal(results[0], results[-1]) else "no", offloaded)
        del model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=("llama", "generate", "diffusion"))
    parser.add_argument("contenders", nargs="*", default=list(CONTENDERS), help=", ".join(CONTENDERS))
    parser.add_argument("--layers", type=int)
    arguments = parser.parse_args()
    # torchao comes last, since the Inductor options that it sets stay on.
    contenders = sorted(arguments.contenders, key=list(CONTENDERS).index)
    torch._dynamo.config.recompile_limit = 64
    print_machine()
    with torch.no_grad():
        benchmark, default_layers = {"llama": (llama, 32), "generate": (generate, 16), "diffusion": (diffusion, 8)}[
            arguments.model
        ]
        benchmark(contenders, arguments.layers or default_layers)
