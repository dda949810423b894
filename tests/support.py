"""What many tests share. The oracles use float64 and torch's own casts, and none of the package's arithmetic."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import hypothesis
import torch

import float8
from float8 import Recipe

E4M3, E5M2, FNUZ = FP8_DTYPES = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz
DENSE_DTYPES = torch.bfloat16, torch.float16, torch.float32
GRANULARITIES = "row", "tensor", "block", (3, 20)
ROOT = Path(__file__).parents[1]

quick = hypothesis.settings(
    max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)


def weight(*shape, granularity="row", activations="auto", fp8=E4M3, dtype=torch.float32, device="cpu"):
    """A random Float8Tensor whose rows and columns differ in size, so that a wrong scale shows."""
    values = torch.randn(shape) * torch.rand(*shape[:-1], 1).mul(3).exp() * torch.rand(shape[-1]).exp() / 16
    input_scale = 0.02 if activations == "static" else None
    return float8.quantize(values.to(device, dtype), Recipe(granularity, activations, fp8), input_scale=input_scale)


def block_shape(granularity, shape):
    rows, columns = max(shape[-2], 1), max(shape[-1], 1)
    return {"row": (1, columns), "tensor": (rows, columns), "block": (128, 128)}.get(granularity, granularity)


def exact(w):
    """The float64 values of a Float8Tensor that is not transposed, from its public attributes."""
    rows, columns = block_shape(w.recipe.granularity, w.shape)
    scale = w.scale.double().repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return w.qdata.float().double() * scale[..., : w.shape[-2], : w.shape[-1]]


def codes(tensor):
    return getattr(tensor, "qdata", tensor).view(torch.uint8).cpu()


def assert_same_storage(actual, expected):
    assert isinstance(actual, float8.Float8Tensor)
    assert actual.recipe == expected.recipe
    assert torch.equal(codes(actual), codes(expected))
    assert torch.equal(actual.scale.cpu(), expected.scale.cpu())


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def run_python(code, *, cwd=ROOT, **environment):
    """What the code prints in a new process, which imports float8 from `cwd`."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def kept_share(change, update):
    """How much of an update a change holds: its projection on the update. Rounding noise projects to nothing."""
    return ((change.double() * update.double()).sum() / update.double().square().sum()).item()
