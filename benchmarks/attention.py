"""Attention in eight bits, beside torch's backends and any peer that is installed.

Run: python benchmarks/attention.py {errors,kl,denoiser,kernels,wan} ... [--layers N]

`errors` and `kl` also run on a CPU, by the reference, and `denoiser` always does. `wan` has random weights.
"""

import argparse
import contextlib
import copy
import functools
import gc
import os

import torch
import transformers
from accuracy import GPL, SMOLLM2
from models import CONTENDERS, PEERS
from timing import graph_time, print_header, print_machine, print_row, wall_time
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as in_torch
from torch.overrides import TorchFunctionMode

import float8
from float8.kernels.registry import cached_plan
from float8.reference import sdpa as reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = {"24 x 4,608": (24, 4608, False), "40 x 32,760": (40, 32760, False), "causal, 32 x 8,192": (32, 8192, True)}
KL_TOKENS, KL_WINDOWS = 640, 4
DDPM, IMAGES = "google/ddpm-cifar10-32", 16
WAN_STEPS = 2
WAN_OPTIONS = {"height": 480, "width": 832, "num_frames": 81, "guidance_scale": 1.0, "output_type": "latent"}


@contextlib.contextmanager
def without(kernels):
    os.environ["FLOAT8_DISABLED_KERNELS"] = kernels
    cached_plan.cache_clear()
    yield
    del os.environ["FLOAT8_DISABLED_KERNELS"]
    cached_plan.cache_clear()


def contenders():
    """Maps each name to a function with the arguments of torch's, and to the context that it runs in."""
    found = {"float8": (float8.scaled_dot_product_attention, functools.partial(without, "torch_attention"))}
    if DEVICE == "cpu":
        return found
    found["float8, portable"] = found["float8"][0], functools.partial(without, "torch_attention,sm90_attention")
    found["cuDNN"] = in_torch, functools.partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION)
    found["flash"] = in_torch, functools.partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION)
    with contextlib.suppress(ImportError):
        from sageattention import sageattn

        found["SageAttention"] = sageattn, contextlib.nullcontext
    return found


def tokens(heads, length, is_hard=False):
    """Hard inputs have an offset in each channel. In every 32nd, that of the keys is 20 more, and queries are 4x."""
    query, key, value = torch.randn(3, 1, heads, length, 128, device=DEVICE)
    if is_hard:
        offsets = torch.randn(3, 1, heads, 1, 128, device=DEVICE)
        query, key, value = query + 0.5 * offsets[0], key + offsets[1], value + 0.1 * offsets[2]
        key[..., ::32] += 20
        query[..., ::32] *= 4
    return [each.bfloat16() for each in (query, key, value)]


def errors(arguments):
    cases = {"Gaussian": (4608, False), "hard": (4608, True), "Gaussian, 200,000 keys": (200_000, False)}
    rows = {name: [] for name in contenders()}
    for length, is_hard in cases.values():
        query, key, value = tokens(4 if length < 10**4 else 1, length, is_hard)
        query = query[:, :, :1024]
        exact = in_torch(query.float(), key.float(), value.float())
        for name, (attend, context) in contenders().items():
            with context():
                rows[name].append(f"{(attend(query, key, value) - exact).norm() / exact.norm():.4f}")
    print_header("Relative error against float32", "", *cases)
    for name, row in rows.items():
        print_row(name, *row)


def kl(arguments):
    print_header(
        f"From attention alone, on {KL_WINDOWS} x {KL_TOKENS} tokens of the GPL-3", "", "KL", "top-1 agreement"
    )
    for name in SMOLLM2, "openai-community/gpt2":
        dtype = torch.float32 if DEVICE == "cpu" else torch.float16
        original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(DEVICE)
        text = transformers.AutoTokenizer.from_pretrained(name)(GPL.read_text("utf-8"), return_tensors="pt")
        batches = [{"input_ids": each} for each in text.input_ids.split(KL_TOKENS, dim=1)[:KL_WINDOWS]]
        model = copy.deepcopy(original)
        float8.set_attention(model, "fp8")
        with without("torch_attention"):
            result = float8.compare(original, model, batches, layers=False)
        print_row(name, f"{result.kl:.4f}", f"{result.top1:.1%}")


class AttendingWith(TorchFunctionMode):
    def __init__(self, attend):
        self.attend = attend

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is in_torch and args[0].shape[2] >= reference.TILE:
            return self.attend(*args)
        return func(*args, **kwargs or {})


def rounded(query, key, value):
    """Calls the reference itself, since `set_attention` would leave a head of 256 to torch."""
    return reference.sdpa(query, key, value, mask=None, is_causal=False, scale=query.shape[3] ** -0.5)


def uniform(query, key, value):
    """Shows how much the model depends on its attention at all."""
    return in_torch(torch.zeros_like(query), key, value)


def denoiser(arguments):
    from diffusers import DDIMPipeline

    pipeline = DDIMPipeline.from_pretrained(DDPM)  # It stays on the CPU, since a GPU would convolve in TF32.
    pipeline.set_progress_bar_config(disable=True)

    def images(context):
        generator = torch.Generator().manual_seed(0)
        with context:
            return torch.from_numpy(pipeline(IMAGES, generator, num_inference_steps=50, output_type="np").images)

    exact = images(contextlib.nullcontext())
    print_header(f"{DDPM}: {IMAGES} images' PSNR against float32, in dB", "", "median", "lowest")
    contexts = {
        "attention in eight bits": AttendingWith(rounded),
        "autocast to bf16": torch.autocast("cpu", torch.bfloat16),
        "uniform attention": AttendingWith(uniform),
    }
    for name, context in contexts.items():
        decibels = -10 * (images(context) - exact).square().mean((1, 2, 3)).log10()
        print_row(name, decibels.median().item(), decibels.min().item())


def kernels(arguments):
    print_header("Milliseconds, with bf16 in and out", "heads x tokens", *contenders())
    for label, (heads, length, is_causal) in SHAPES.items():
        inputs, row = tokens(heads, length), []
        for name, (attend, context) in contenders().items():
            call = functools.partial(attend, *inputs, is_causal=is_causal)
            with context():  # SageAttention cannot be captured in a CUDA graph.
                time = wall_time(call, 5) if name == "SageAttention" else graph_time(lambda _, call=call: call())
            row.append(f"{time / 1000:.3f}")
        print_row(label, *row)


def with_fp8_attention(model):
    float8.quantize_(model)
    float8.set_attention(model, "fp8")


def wan_step_milliseconds(convert, layers):
    from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel

    gc.collect()  # The contender before this one lies in reference cycles.
    with torch.device(DEVICE):
        model = WanTransformer3DModel(num_layers=layers).bfloat16()
    convert(model)
    model.compile_repeated_blocks(fullgraph=True)
    pipeline = WanPipeline(None, None, None, FlowMatchEulerDiscreteScheduler(), model)
    pipeline.set_progress_bar_config(disable=True)
    prompt = torch.randn(1, 512, 4096, dtype=torch.bfloat16, device=DEVICE)
    call = functools.partial(pipeline, prompt_embeds=prompt, num_inference_steps=WAN_STEPS, **WAN_OPTIONS)
    return wall_time(call, rounds=3) / 1000 / WAN_STEPS


def wan(arguments):
    conversions = {"bf16": CONTENDERS["bf16"], "float8": float8.quantize_, "float8, set_attention": with_fp8_attention}
    conversions |= {peer: CONTENDERS[peer] for peer in PEERS}  # They come last, since they change Inductor's options.
    print_header(f"{arguments.layers} of Wan 14B's blocks, 32,760 tokens", "", "ms a step", "speed over bf16")
    times = {}
    for name, convert in conversions.items():
        times[name] = wan_step_milliseconds(convert, arguments.layers)
        print_row(name, times[name], times["bf16"] / times[name])


if __name__ == "__main__":
    parts = {each.__name__: each for each in (errors, kl, denoiser, kernels, wan)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--layers", type=int, default=4, help="of Wan 14B's 40")
    arguments = parser.parse_args()
    if DEVICE == "cuda":
        print_machine()
    torch.manual_seed(0)
    with torch.no_grad():
        for part in arguments.parts:
            parts[part](arguments)
