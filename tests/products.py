"""The float64 oracle for products."""

import torch
from support import E4M3, E5M2, block_shape, exact

import float8


def rounded_activations(x, w):
    """x [M, K] in float64, as fp8 leaves it under w's recipe."""
    fp8 = E4M3 if w.recipe.dtype == E5M2 else w.recipe.dtype
    largest = torch.tensor(torch.finfo(fp8).max, device=x.device)
    groups = []
    for group in x.float().split(block_shape(w.recipe.granularity, w.shape)[1], dim=1):
        amax = group.abs().amax(1, keepdim=True).clamp(max=w.recipe.activation_cap or torch.inf)
        scale = (amax / largest).clamp(min=2.0**-126) if w.input_scale is None else w.input_scale
        groups.append((group / scale).clamp(-largest, largest).to(fp8).double() * scale.double())
    return torch.cat(groups, dim=1)


def assert_is_product(actual, x, w, bias=None, kernel=None):
    """Each element is within what rounding explains of `F.linear(x, w, bias)`."""
    assert (type(actual), actual.dtype, actual.shape) == (torch.Tensor, x.dtype, (*x.shape[:-1], len(w)))
    if actual.numel() == 0:
        return
    kernel = kernel or float8.explain(x, w, bias).kernel
    uses_fp8_cores = kernel.startswith(("scaled_mm", "sm90_gemm", "cuda_mma_gemm"))
    x = x.detach().reshape(actual.numel() // len(w), w.shape[1])
    quantizes = uses_fp8_cores or w.recipe.activations in ("dynamic", "static")
    wide_x = rounded_activations(x, w) if quantizes and x.numel() else x.double()
    expected = wide_x @ exact(w).T + (0 if bias is None else bias.double())

    unit = torch.finfo(x.dtype).eps / 2
    per_term = (w.shape[1] + 4) * 2.0**-24
    if uses_fp8_cores:
        per_term += 2.0**-10  # they keep about 14 bits while adding 128 terms
    rounds_blocks = kernel.endswith(("mixed_gemm", "dequant_gemm")) and w.scale.shape[1] > 1
    if rounds_blocks or kernel in ("dequantize_matmul", "rounded_matmul") or kernel.startswith("cpu"):
        per_term += 2 * unit  # the operands may be rounded to x's dtype
    bound = per_term * (wide_x.abs() @ exact(w).abs().T) + 1.01 * unit * expected.abs() + torch.finfo(x.dtype).tiny
    excess = (actual.double().reshape(expected.shape) - expected).abs() / bound
    assert excess.max() <= 1, f"{kernel} is {excess.max():.3g} times its bound away"
