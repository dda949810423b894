"""Whole models on a GPU, through their libraries' own calls, beside bf16 and torchao. Weights are random.

Run: python benchmarks/models.py {llama,qwen,qwen-moe,bert,flux} ... [--eager] [--contenders NAME ...] [--layers N]

torchao takes part where it is installed. Compiled contenders each have a process, since it changes Inductor's options.
They compile side by side, and are then timed in turns. All of them are on the GPU at once: at full depth that takes
about 50 GB for each model. Language models always run eagerly here, and generation.py times their compiled calls.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import importlib.util
import statistics

import torch
import transformers
from timing import print_header, print_machine, print_row, processes, wall_time

import float8

STEPS = 8
SIZES_8B = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}


def llama(layers=32):
    config = transformers.LlamaConfig(num_hidden_layers=layers, intermediate_size=14336, vocab_size=128256, **SIZES_8B)
    return transformers.LlamaForCausalLM(config)


def qwen(layers=36):
    config = transformers.Qwen3Config(num_hidden_layers=layers, intermediate_size=12288, vocab_size=151936, **SIZES_8B)
    return transformers.Qwen3ForCausalLM(config)


def qwen_moe(layers=24):
    """Qwen3-30B-A3B has 48 layers."""
    sizes = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(num_hidden_layers=layers, **sizes, **experts))


def bert(layers=24):
    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096}
    return transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers, **sizes))


def flux(layers=19):
    from diffusers import FluxTransformer2DModel

    return FluxTransformer2DModel(num_layers=layers, num_single_layers=2 * layers)


def generate(model, eager, prompt_tokens, new_tokens):
    prompt = torch.randint(3, 1000, (1, prompt_tokens), device="cuda")
    options = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "do_sample": False, "pad_token_id": 0}
    return functools.partial(model.generate, prompt, **options)


def encode(model, eager):
    model = model if eager else torch.compile(model, mode="reduce-overhead")
    return torch.no_grad()(functools.partial(model, torch.randint(1000, (1, 256), device="cuda")))


def denoise(model, eager):
    from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline

    if not eager:
        model.compile_repeated_blocks(fullgraph=True)
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    pipeline = FluxPipeline(scheduler=FlowMatchEulerDiscreteScheduler(), transformer=model, **absent)
    pipeline.set_progress_bar_config(disable=True)
    prompt, pooled = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in ((1, 512, 4096), (1, 768)))
    options = {"num_inference_steps": STEPS, "output_type": "latent"}
    return functools.partial(pipeline, prompt_embeds=prompt, pooled_prompt_embeds=pooled, **options)


GENERATING = {
    "16 tokens after 16": functools.partial(generate, prompt_tokens=16, new_tokens=16),
    "first token after 4,096": functools.partial(generate, prompt_tokens=4096, new_tokens=1),
}
MODELS = {
    "llama": (llama, GENERATING),
    "qwen": (qwen, GENERATING),
    "qwen-moe": (qwen_moe, GENERATING),
    "bert": (bert, {"256 tokens": encode}),
    "flux": (flux, {f"{STEPS} steps at 1024 x 1024": denoise}),
}


def torchao(model, weight_only):
    from torchao import quantization as ao

    row = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow())
    config = ao.Float8WeightOnlyConfig() if weight_only else row
    ao.quantize_(model, config, lambda module, name: isinstance(module, torch.nn.Linear) and name != "lm_head")


CONTENDERS = {
    "bf16": lambda model: None,
    "float8": float8.quantize_,
    "torchao-row": functools.partial(torchao, weight_only=False),
    "torchao-weight-only": functools.partial(torchao, weight_only=True),
}
PEERS = [name for name in CONTENDERS if name.startswith("torchao") and importlib.util.find_spec("torchao")]
CALLS = {}  # of the contenders that this process runs


@functools.cache
def built(name, contender, layers):
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = MODELS[name][0](*[layers] if layers else []).eval().requires_grad_(False)
    torch.set_default_dtype(torch.float32)
    CONTENDERS[contender](model)
    torch.cuda.empty_cache()
    return model


def warm_up(name, contender, case, eager, layers):
    call = CALLS[name, contender] = MODELS[name][1][case](built(name, contender, layers), eager)
    call(), call()


def milliseconds(name, contender):
    return wall_time(CALLS[name, contender], rounds=1, warm_up=False) / 1000


def compare(workers, case, eager, layers):
    """The contenders take turns, because the host's speed drifts, and so does the GPU's pause between kernels."""
    for done in [worker.submit(warm_up, *key, case, eager, layers) for key, worker in workers.items()]:
        done.result()
    mode = "eager" if eager or case in GENERATING else "compiled"
    print_header(f"{case}, {mode}", "", "", "ms, median", "ms, best", "speed over bf16")
    rounds = []
    while len(rounds) < 3 or (len(rounds) < 200 and sum(map(sum, rounds)) < 2000 * len(workers)):
        rounds.append([worker.submit(milliseconds, *key).result() for key, worker in workers.items()])
    times = dict(zip(workers, zip(*rounds, strict=True), strict=True))
    for (name, contender), own in times.items():
        speed = statistics.median(bf16 / time for bf16, time in zip(times[name, "bf16"], own, strict=True))
        print_row(name, contender, statistics.median(own), min(own), speed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--eager", action="store_true", help="compile nothing")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["float8", *PEERS], help="beside bf16")
    parser.add_argument("--layers", type=int)
    arguments = parser.parse_args()
    print_machine()
    print(f"transformers {transformers.__version__}")
    keys = [(name, contender) for name in arguments.models for contender in ["bf16", *arguments.contenders]]
    in_this_process = contextlib.nullcontext(dict.fromkeys(keys, concurrent.futures.ThreadPoolExecutor(1)))
    with in_this_process if arguments.eager else processes(keys) as workers:
        for case in dict.fromkeys(case for name in arguments.models for case in MODELS[name][1]):
            taking_part = {key: worker for key, worker in workers.items() if case in MODELS[key[0]][1]}
            compare(taking_part, case, arguments.eager, arguments.layers)
