"""What an entry of a kernel table is, and what it is told about a call."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from float8 import reference
from float8.recipe import Block, count_blocks

Run = TypeVar("Run")

# "auto" gains nothing by quantizing activations for a product that only waits for its weight, or for one so small that
# the extra launch is most of its time.
FEW_ROWS = 16
_SMALL_PRODUCT_ROWS, _SMALL_PRODUCT, _SMALL_PRODUCT_ON_HOPPER = 128, 2**29, 2**28
MANY_ROWS = 512  # from here on it quantizes wherever the GPU can, so compiled code may do that ahead of the product


class Device(NamedTuple):
    """What kernels may ask about a device. Tests fake one to reach other machines' refusals."""

    handle: torch.device
    capability: int = 0  # 90 for sm90, and 0 for anything but an NVIDIA GPU
    multiprocessors: int = 0


@functools.cache
def describe(device: torch.device) -> Device:
    if device.type != "cuda" or torch.version.hip:
        return Device(device)
    properties = torch.cuda.get_device_properties(device)
    return Device(device, 10 * properties.major + properties.minor, properties.multi_processor_count)


class Product(NamedTuple):
    """A product x [m, k] @ weight [n, k].T + bias, without its data. x and the bias are contiguous."""

    device: Device
    m: int
    n: int
    k: int
    out_shape: tuple[int, ...]  # x's leading dimensions, which hold its m rows, and then n
    dtype: torch.dtype  # of x, the bias and the result
    weight_dtype: torch.dtype
    weight_strides: tuple[int, int]
    weight_is_aligned: bool  # it starts on a 16-byte boundary, as x always does
    block: Block
    scale_strides: tuple[int, int]
    has_bias: bool
    activations: str
    fast_accumulation: bool
    activation_cap: float

    @property
    def must_quantize_activations(self) -> bool:
        return self.activations in ("dynamic", "static")

    @property
    def has_block_scales(self) -> bool:
        """Whether the scale changes along k."""
        return count_blocks(self.k, self.block[1]) > 1

    @property
    def sizes(self) -> tuple[int, ...]:
        """How the CUDA products' arguments end: m, n, k, a block's rows, and the strides of the scales."""
        return self.m, self.n, self.k, bounded(self.block, (self.n, self.k))[0], *self.scale_strides


# Takes x, qdata, scale, bias and input_scale.
Multiply = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None], Tensor]


class Entry(Generic[Run]):
    """One way to do a job. `refusal` takes a description of the job and says why this entry will not do it."""

    def __init__(self, name: str, refusal: Callable[..., str | None], run: Run) -> None:
        self.name = name
        self.refusal = refusal
        self.run = run

    def __repr__(self) -> str:
        return f"Entry({self.name!r})"


# Products are planned once per shape, so their entries return the function that multiplies.
ProductEntry = Entry[Callable[[Product], Multiply]]


def never_refuses(*job: Any) -> None:
    return None


def fp8_cores_refusal(p: Product) -> str | None:
    """Why no kernel that multiplies fp8 by fp8 will take the product."""
    if not p.device.capability:
        return "needs an NVIDIA GPU"
    if p.device.capability < 89:
        return f"needs fp8 tensor cores (sm89 or newer), and this GPU is sm{p.device.capability}"
    if p.activations == "none":
        return "quantizes activations, and the recipe's are 'none'"
    if p.activations == "auto" and p.m <= FEW_ROWS:
        return f"quantizing activations does not pay for {FEW_ROWS} rows or fewer"
    small = _SMALL_PRODUCT_ON_HOPPER if p.device.capability == 90 else _SMALL_PRODUCT
    if p.activations == "auto" and p.m <= _SMALL_PRODUCT_ROWS and p.m * p.n * p.k < small:
        return "quantizing activations does not pay for a product this small"
    return "NVIDIA's tensor cores do not read e4m3fnuz" if p.weight_dtype == torch.float8_e4m3fnuz else None


def first_to_accept(table: Iterable[Entry[Run]], *job: Any) -> Entry[Run]:
    return next(entry for entry in table if entry.refusal(*job) is None)


def bounded(block: Block, shape: Sequence[int]) -> Block:
    """The block as kernels take it: both sizes are positive, and no larger than the matrix."""
    return min(block[0] or shape[0], shape[0]), min(block[1] or shape[1], shape[1])


def aligned(tensor: Tensor) -> Tensor:
    """The tensor or a copy of it: contiguous, and starting on a 16-byte boundary."""
    usable = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if usable else tensor.clone(memory_format=torch.contiguous_format)


def quantizing_first(product: Callable[..., Tensor], p: Product, quantize: Callable[..., Any]) -> Multiply:
    """Completes a `product` that takes x in fp8, its scales, qdata, scale and an aligned bias."""

    def multiply(x: Tensor, qdata: Tensor, scale: Tensor, bias: Tensor | None, input_scale: Tensor | None) -> Tensor:
        bias = None if bias is None else aligned(bias)
        x, x_scale, _ = reference.quantize_activations(
            x.view(p.m, p.k), p.block, p.weight_dtype, input_scale, p.activation_cap, quantize
        )
        return product(x, x_scale, qdata, scale, bias)

    return multiply
