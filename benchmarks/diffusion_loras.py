"""What a LoRA adds to a step of diffusers' Flux and Wan. Run: python benchmarks/diffusion_loras.py

The blocks have their real width and random weights, and run eagerly. Each Linear in them gets a LoRA of rank 32.
Offloading is by leaves: by blocks, the layers outside them would move with no stream, and be most of so short a step.
`--device cpu` only tries the script out, with tiny models and no stream.
"""

import argparse
import copy
import statistics
import time
from functools import partial

import diffusers
import peft
import torch
from timing import print_header, print_machine, print_row
from torch import nn

import float8

RANK = 32
WARM_UP = 2  # steps. With a stream, the first only finds the order of the layers


def flux(tiny):
    """FLUX.1, with its own share of double and single blocks."""
    image, text = (16, 8) if tiny else (4096, 512)
    model = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=4, num_attention_heads=1 if tiny else 24)
    shapes = {"hidden_states": (1, image, 64), "encoder_hidden_states": (1, text, 4096), "timestep": (1,)}
    shapes |= {"pooled_projections": (1, 768), "img_ids": (image, 3), "txt_ids": (text, 3)}
    return model, {"Flux, 1024 x 1024": shapes}


def wan(tiny):
    """Wan 14B at 480 x 832, where each four frames add 1560 tokens."""
    sizes = {"num_attention_heads": 1, "ffn_dim": 256} if tiny else {}
    area = (4, 4) if tiny else (60, 104)
    model = diffusers.WanTransformer3DModel(num_layers=3, **sizes)
    shapes = {"encoder_hidden_states": (1, 512, 4096), "timestep": (1,)}
    return model, {f"Wan, {n} frames": shapes | {"hidden_states": (1, 16, 1 + n // 4, *area)} for n in (9, 33)}


def projections(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear) and "blocks." in name}


def random_lora(model, device):
    """About 2% of each weight's norm."""
    lora = {}
    for name, layer in projections(model).items():
        down = torch.randn(RANK, layer.in_features, device=device) * layer.in_features**-0.5
        up = torch.randn(layer.out_features, RANK, device=device) * 0.002
        lora |= {f"{name}.lora_A.weight": down.bfloat16(), f"{name}.lora_B.weight": up.bfloat16()}
    return lora


def with_peft(model, device):
    config = peft.LoraConfig(r=RANK, target_modules=list(projections(model)), init_lora_weights=False)
    with torch.device(device):
        model.add_adapter(config)
    return model.eval()


def offloaded(model, device, record_stream):
    options = {"use_stream": True, "record_stream": record_stream} if device.type == "cuda" else {}
    model.enable_group_offload(device, offload_type="leaf_level", **options)
    return model


def seconds(function, device):
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


@torch.no_grad()
def contenders(build, device, record_stream):
    """The inputs of each case, and for each placement the models with no LoRA, with set_loras and with PEFT."""
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(device):
        dense, shapes = build(tiny=device.type == "cpu")
        cases = {case: {name: torch.randn(shape) for name, shape in each.items()} for case, each in shapes.items()}
    torch.set_default_dtype(torch.float32)
    for layer in projections(dense).values():
        # As trained weights are. torch's uniform ones crowd the top of fp8's range, which slows a merge severalfold.
        layer.weight.normal_(std=(3 * layer.in_features) ** -0.5)
    model, lora = copy.deepcopy(dense.eval()), random_lora(dense, device)
    float8.quantize_(model)

    resident = [model, copy.deepcopy(model), with_peft(copy.deepcopy(model), device)]
    streamed = [copy.deepcopy(model), copy.deepcopy(model), with_peft(dense, device)]
    streamed = [offloaded(each, device, record_stream) for each in streamed]
    for models in (resident, streamed):
        float8.set_loras(models[1], lora)
    return cases, {("resident", "fp8"): resident, ("streamed", "bf16"): streamed}


@torch.no_grad()
def step_times(models, inputs, device, steps):
    """Milliseconds, by model. They take turns, so that a drift of the GPU's clock or the host's load favours none."""
    turns = [[1000 * seconds(partial(model, **inputs), device) for model in models] for _ in range(WARM_UP + steps)]
    return list(zip(*turns[WARM_UP:], strict=True))


def print_case(case, placement, times):
    (weights, peft_weights), (base, merged, unmerged) = placement, map(statistics.median, times)
    print_row(
        case, weights, base, merged, f"{merged / base:.3f}", f"{unmerged:.2f} in {peft_weights}", unmerged / merged
    )


def measure(build, device, record_stream, steps):
    cases, placements = contenders(build, device, record_stream)
    for placement, models in placements.items():
        for case, inputs in cases.items():
            print_case(case, placement, step_times(models, inputs, device, steps))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--record-stream", action="store_true", help="diffusers' option, which is off by default")
    parser.add_argument("--steps", type=int, default=15, help="of each model, whose median counts")
    arguments = parser.parse_args()
    if arguments.device.type == "cuda":
        print_machine()
    columns = "", "Weights", "No LoRA", "set_loras", "Over no LoRA", "PEFT", "Over set_loras"
    print_header(f"Milliseconds for a step, with rank {RANK} on every projection", *columns)
    for each in (flux, wan):
        measure(each, arguments.device, arguments.record_stream, arguments.steps)
