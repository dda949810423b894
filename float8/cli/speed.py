"""`float8 check --speed`: a layer and a decoding step beside dense ones, and every kernel that could have run."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from float8.contract import registry, report, survey, timing
from float8.kernels.attention import APPEND, DECODE_ATTENTION
from float8.kernels.attention.problems import Append, DecodeAttention
from float8.kernels.runtime.device import Device
from float8.recipe import Recipe
from float8.reference import kv_store
from float8.tensor import explain, quantize

SIZE = 4096
RECIPES = {"default": Recipe(), "block": Recipe("block"), "weights only": Recipe(activations="none")}
_GPU_ROWS, _CPU_ROWS = (1, 16, 128, 1024, 4096), (1, 16, 128)
_GPU_CONTEXTS, _CPU_CONTEXTS = ((1, 1024), (8, 8192)), ((1, 1024),)  # sequences, and the tokens in each
_COPIES = 12  # of the weight, which take turns so that no cache holds the next one
_HEAD, _SHARING = 128, 4  # a head's size, and the query heads for each head of the cache

Attend = Callable[..., Tensor]  # It takes a new token's query, key and value [batch, heads, size].


@torch.no_grad()
def tables(device: Device) -> Iterator[str]:
    """Yields their lines, in Markdown. GPUs before sm80 do not multiply bfloat16, so they are timed in float16."""
    dtype, dense_name = (torch.float16, "fp16") if 0 < device.capability < 80 else (torch.bfloat16, "bf16")
    random = functools.partial(torch.randn, dtype=dtype, device=device.handle)
    for table in _layer(random, dense_name), _decoding_step(random, dense_name), _every_kernel(device):
        yield ""
        yield from table


def _layer(random: Callable[..., Tensor], dense_name: str) -> Iterator[str]:
    def microseconds(x: Tensor, weight: Tensor) -> float:
        return timing.microseconds(functools.partial(F.linear, x), [weight.clone() for _ in range(_COPIES)], x.device)

    dense = random(SIZE, SIZE)
    yield f"F.linear with a weight of {SIZE} x {SIZE}: the speed over {dense_name}'s, and the kernel\n"
    yield f"| Rows | {dense_name}, us | {' | '.join(RECIPES)} |"
    yield "|---" * (2 + len(RECIPES)) + "|"
    weights = [quantize(dense, recipe) for recipe in RECIPES.values()]
    for rows in _CPU_ROWS if dense.is_cpu else _GPU_ROWS:
        x = random(rows, SIZE)
        baseline = microseconds(x, dense)
        cells = (f"{baseline / microseconds(x, weight):.2f}x {explain(x, weight).kernel}" for weight in weights)
        yield f"| {rows} | {baseline:.1f} | {' | '.join(cells)} |"


def _decoding_step(random: Callable[..., Tensor], dense_name: str) -> Iterator[str]:
    """Times the products and the attention of a layer with Llama's proportions."""
    heads, width = max(1, SIZE // _HEAD // _SHARING), 7 * SIZE // 2
    query_heads = SIZE // _HEAD
    shapes = ((query_heads + 2 * heads) * _HEAD, SIZE), (SIZE, SIZE), (2 * width, SIZE), (SIZE, width)
    dense = [random(shape).div_(shape[1] ** 0.5) for shape in shapes]
    quantized = [quantize(weight) for weight in dense]

    def step(weights: list, attend: Attend, x: Tensor) -> Tensor:
        qkv, out, gate_up, down = weights
        parts = F.linear(x, qkv).unflatten(1, (-1, _HEAD)).split([query_heads, heads, heads], dim=1)
        x = F.linear(attend(*(part.contiguous() for part in parts)).flatten(1), out)
        gate, up = F.linear(x, gate_up).chunk(2, dim=1)
        return F.linear(F.silu(gate) * up, down)

    yield f"A decoding step of a layer of {SIZE}, in microseconds, and in brackets its attention alone\n"
    yield f"| Sequences x tokens | {dense_name} | fp8 weights | fp8 weights and cache |"
    yield "|---|---|---|---|"
    for batch, length in _CPU_CONTEXTS if dense[0].is_cpu else _GPU_CONTEXTS:
        x, (keys, values) = random(batch, SIZE), random(2, batch, heads, length, _HEAD)
        query, key, value = (random(batch, count, _HEAD) for count in (query_heads, heads, heads))
        cells = []
        for weights, make_attention in (
            (dense, _torch_attention),
            (quantized, functools.partial(_own_attention, is_rounded=False)),
            (quantized, functools.partial(_own_attention, is_rounded=True)),
        ):
            attend = make_attention(keys, values)
            whole = timing.microseconds(functools.partial(step, weights, attend), [x], x.device)
            alone = timing.microseconds(functools.partial(attend, key=key, value=value), [query], x.device)
            cells.append(f"{whole:.1f} ({alone:.1f})")
        yield f"| {batch} x {length} | {' | '.join(cells)} |"


def _torch_attention(keys: Tensor, values: Tensor) -> Attend:
    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys[:, :, -1], values[:, :, -1] = key, value
        # The query heads that share a head of the cache are its rows, so that no backend has to repeat the cache.
        return F.scaled_dot_product_attention(query.unflatten(1, (keys.shape[1], -1)), keys, values).flatten(1, 2)

    return attend


def _own_attention(keys: Tensor, values: Tensor, is_rounded: bool) -> Attend:
    batch, _, length, _ = keys.shape
    store = kv_store.empty_store(keys, values, length, is_rounded)
    kv_store.write(store, keys, values, 0)
    position = torch.tensor(length - 2, device=keys.device)  # Like most tokens, it completes no block.
    mask = keys.new_ones(batch, length, dtype=torch.bool)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        APPEND(Append(key, value, store, position))
        return DECODE_ATTENTION(DecodeAttention(query, store, position, mask, scale=_HEAD**-0.5))

    return attend


def _every_kernel(device: Device) -> Iterator[str]:
    cases, results = registry.speed_cases(device), []
    registry.build([need for each in cases for need in survey.needs(*each)])
    yield from report.heading(device)
    for operation, case in cases:
        try:
            results.append(survey.measure(operation, case))
        except torch.OutOfMemoryError:
            yield f"| {operation.name} | {case.label} | | | out of memory |"
        else:
            yield report.row(results[-1])
    yield ""
    yield from report.losses(results)
