"""The models behind checkpoints/native-v*. As a script, it stores the missing ones and extends the manifest."""

import functools
import hashlib
import itertools
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import float8
from float8 import Recipe
from float8.checkpoint.formats.native import VERSION

STORE = Path(__file__).parents[1] / "checkpoints"
MANIFEST = STORE / "MANIFEST.sha256"
FP8_DTYPES = {"e4m3fn": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "e4m3fnuz": torch.float8_e4m3fnuz}
SHARD_SIZE = 4000


class Conv1D(nn.Module):
    """Like transformers', with its weight [in, out]."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(inputs, outputs)), nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


class Experts(nn.Module):
    def __init__(self, inputs, outputs, is_transposed=False):
        super().__init__()
        self.is_transposed = is_transposed
        self.weight = nn.Parameter(torch.randn(3, *((inputs, outputs) if is_transposed else (outputs, inputs))))

    def forward(self, x):
        return torch.bmm(x.expand(3, -1, -1), self.weight if self.is_transposed else self.weight.mT)


class Convolution(nn.Conv1d):
    def forward(self, x):
        return super().forward(x.view(len(x), self.in_channels, -1))


class SideBySide(nn.ModuleDict):
    def forward(self, x):
        return {name: layer(x.to(layer.weight.dtype)) for name, layer in self.items()}


def every_mode(granularity, inputs, outputs):
    return {
        f"{activations}_{name}": (nn.Linear(inputs, outputs), Recipe(granularity, activations, dtype))
        for activations, (name, dtype) in itertools.product(("auto", "dynamic", "static", "none"), FP8_DTYPES.items())
    }


def layouts():
    layers = {
        "bf16": (nn.Linear(48, 32, dtype=torch.bfloat16), Recipe()),
        "fp16": (nn.Linear(48, 32, dtype=torch.float16), Recipe()),
        "fp64": (nn.Linear(48, 32, dtype=torch.float64), Recipe()),
        "fast": (nn.Linear(48, 32), Recipe(activations="dynamic", fast_accumulation=True)),
        "capped": (nn.Linear(48, 32), Recipe(activations="dynamic", activation_cap=0.75)),
        "transposed_square": (Conv1D(48, 48), Recipe()),
        "transposed_static": (Conv1D(48, 32), Recipe((5, 16), "static")),
        "experts": (Experts(48, 16), Recipe((5, 16))),
        "experts_static": (Experts(48, 16), Recipe("tensor", "static")),
        "experts_transposed": (Experts(48, 16, is_transposed=True), Recipe(activations="dynamic")),
        "convolution": (Convolution(8, 6, 3), Recipe((4, 10), "none")),
        "dense": (nn.Linear(48, 8), None),
    }
    for name in ("capped", "dense"):
        layer = layers[name][0]
        layers[f"tied_to_{name}"] = (tied := nn.Linear(48, layer.out_features)), None
        tied.weight = layer.weight
    return layers


CASES = {
    "row": functools.partial(every_mode, "row", 48, 32),
    "tensor": functools.partial(every_mode, "tensor", 48, 32),
    "block": functools.partial(every_mode, "block", 144, 130),
    "custom_block": functools.partial(every_mode, (3, 20), 50, 13),
    "layouts": layouts,
    "sharded": layouts,
}


def build(case):
    """The dense model, and each layer's recipe."""
    layers = CASES[case]()
    return SideBySide({name: layer for name, (layer, _) in layers.items()}), {n: r for n, (_, r) in layers.items() if r}


def quantized(case):
    model, recipes = build(case)
    for name, recipe in recipes.items():
        weight = model[name].weight
        weight.data *= torch.rand(weight.shape[-1]).mul(2).exp() * torch.rand(*weight.shape[:-1], 1).mul(2).exp()
        scale = torch.tensor([0.01, 0.02, 0.003]) if weight.ndim == 3 else 0.004
        scales = {"weight": scale} if recipe.activations == "static" else None
        float8.quantize_(model[name], recipe, convolutions=True, input_scales=scales)
    return model


def save(state, case, folder):
    float8.save(state, folder, **({"max_shard_size": SHARD_SIZE} if case == "sharded" else {}))


def hashes():
    files = (path for path in sorted(STORE.glob("*/**/*")) if path.is_file())
    return {path.relative_to(STORE).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def listed_hashes():
    return dict(line.split("  ")[::-1] for line in MANIFEST.read_text().splitlines())


if __name__ == "__main__":
    for case in CASES:
        if not (folder := STORE / f"native-v{VERSION}" / case).exists():
            torch.manual_seed(0)
            model = quantized(case)
            save(model, case, folder)
            torch.save(model.state_dict(keep_vars=case == "sharded"), folder / "model.pt")
            x = torch.randn(4, next(iter(model.values())).in_features)
            with torch.no_grad():
                safetensors.torch.save_file(model(x) | {"input": x}, folder / "expected.safetensors")
    with MANIFEST.open("a") as manifest:
        listed = listed_hashes()
        manifest.writelines(f"{digest}  {name}\n" for name, digest in hashes().items() if name not in listed)
