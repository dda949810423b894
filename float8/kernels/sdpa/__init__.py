"""Attention in eight bits. torch's own attention competes with the kernels, and takes the calls that would not gain."""

from typing import Any

import torch
from torch import Tensor

from float8.kernels import proof
from float8.kernels.kernel import Kernel, torch_kernel
from float8.kernels.registry import Operation
from float8.kernels.sdpa import cuda
from float8.kernels.sdpa.problem import Sdpa, microseconds
from float8.reference import sdpa as reference

_TORCH_BLOCK_QUERIES, _TORCH_BLOCK_CYCLES = 128, 4500  # as cuDNN's times on an H200 suggest


def mismatch(query: Any, key: Any, value: Any, mask: Any, is_causal: bool) -> str | None:
    """Returns why these tensors or specs are no call of the operation."""
    if len(query.shape) != 4 or len(key.shape) != 4 or key.shape != value.shape:
        return "needs a query, and a key and value of one shape, in four dimensions"
    if 0 in (*query.shape, *key.shape):
        return "needs tensors that are not empty"
    (batch, heads, queries, size), keys = query.shape, key.shape[2]
    if key.shape[0] != batch or key.shape[3] != size or heads % key.shape[1]:
        return "needs the query's batch and head size in the key, and a whole number of its heads for each of the key's"
    if size not in cuda.HEAD_SIZES:
        return "needs a head size of 64 or 128"
    if not (query.dtype == key.dtype == value.dtype and query.device == key.device == value.device):
        return "needs the query, key and value in one dtype and on one device"
    if mask is None:
        return None
    if is_causal or mask.dtype != torch.bool or mask.device != query.device:
        return "takes a mask only if it is boolean, is on the query's device, and comes without is_causal"
    if len(mask.shape) != 3 or not (_broadcasts(mask.shape[0], batch) and _broadcasts(mask.shape[1], queries)):
        return "needs a mask that fits the batch and the queries"
    return None if mask.shape[2] == keys else "needs a mask with an entry for each key"


def _broadcasts(size: int, wanted: int) -> bool:
    return size == 1 or size == wanted  # Dynamo cannot look for a symbolic size in a tuple.


class _SdpaOperation(Operation):
    def describe(self, specs: Sdpa) -> Sdpa:
        if reason := mismatch(*specs[:5]) or (None if specs.scale > 0 else "needs a positive scale"):
            raise RuntimeError(f"float8: attention {reason}")
        return specs

    def example(self, kernel: Kernel, sample: Sdpa) -> tuple[Sdpa, Tensor]:
        """Gives keys whose sums are exact in any order, and queries that prefer some keys clearly."""
        generator = torch.Generator().manual_seed(0)
        call = proof.random_call(sample._replace(mask=None), generator)
        call = call._replace(query=call.query * 8, key=(call.key * 64).round() / 64)
        if sample.mask is not None:
            is_seen = torch.rand(sample.mask.shape, generator=generator, device="cpu") < 0.8
            call = call._replace(mask=is_seen.to(call.query.device))
        return call, reference.sdpa(**call._asdict(), narrow=cuda.narrow_format(kernel.arithmetic))


def _in_torch(call: Sdpa) -> Tensor:
    query, key, value, mask, is_causal, scale = call
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": key.shape[1] != query.shape[1]}
    mask = None if mask is None else mask[:, None]
    out = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, **options)
    is_laid_out_as_promised = out.stride() == reference.result_strides(query.shape, query.stride())
    return out if is_laid_out_as_promised else reference.empty_result(query).copy_(out)


def _torch_refusal(p: Sdpa) -> str | None:
    is_cpu = p.query.device.handle.type == "cpu" and not p.query.device.capability
    return "leaves a CPU to the reference, which shows what the rounding costs" if is_cpu else None


def _torch_microseconds(p: Sdpa) -> float:
    if not p.query.device.capability:
        return 0.0
    rate = p.query.device.rates.library
    return microseconds(p, (rate, rate), _TORCH_BLOCK_QUERIES, _TORCH_BLOCK_CYCLES)


TORCH = Kernel(
    "torch_attention", _torch_refusal, lambda problem: _in_torch, estimate=_torch_microseconds, proves_itself="never"
)
SDPA = _SdpaOperation(
    "sdpa", [*cuda.KERNELS, TORCH, torch_kernel("reference_attention", reference.sdpa)], f"{__name__}.contract"
)
