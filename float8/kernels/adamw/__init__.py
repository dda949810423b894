"""A step of AdamW on one parameter. Unlike other operations, it writes to the tensors that it is given."""

from typing import Any

import torch

from float8.kernels import proof
from float8.kernels.adamw import cuda
from float8.kernels.adamw.problem import AdamWStep
from float8.kernels.kernel import torch_kernel
from float8.kernels.registry import Operation
from float8.kernels.specs import contiguous_strides
from float8.recipe import FORMATS, grid_shape
from float8.reference import adamw

# A step that is long enough to change many of an example's codes and scales.
_EXAMPLE_COEFFICIENTS = (1.0, 0.9, 0.1, 0.99, 0.01, 1e-8, 0.006, 1e-3)


class _AdamW(Operation):
    def describe(self, specs: AdamWStep) -> AdamWStep:
        weight, scale = specs.weight, specs.scale
        if weight.dtype not in adamw.WEIGHT_DTYPES or (weight.dtype in FORMATS) != (scale is not None):
            raise TypeError(f"a step takes fp8 data with scales, or up to 32 bits without, and not {weight.dtype}")
        expected = [(each, weight.shape) for each in (weight, specs.grad, *specs.state)]
        if scale is not None:
            expected.append((scale, grid_shape(weight.shape, specs.block)))
        for spec, shape in expected:
            layout = zip(spec.shape, spec.strides, contiguous_strides(spec.shape), strict=True)
            is_contiguous = all(size == 1 or stride == wanted for size, stride, wanted in layout)
            if spec.shape != shape or spec.device != weight.device or not is_contiguous:
                raise ValueError(f"a step needs a contiguous {list(shape)} on {weight.device}, not {spec}")
        return specs

    def example(self, kernel: Any, sample: AdamWStep) -> tuple[AdamWStep, Any]:
        call = proof.random_call(sample, generator := torch.Generator().manual_seed(0))
        call.coefficients.copy_(torch.tensor(_EXAMPLE_COEFFICIENTS, device="cpu"))
        # The last byte is the second moment's exponent, which should be near that of the gradient's squares.
        for plane, (low, high) in zip(call.state, ((0, 256), (0, 256), (112, 128)), strict=True):
            plane.copy_(torch.randint(low, high, plane.shape, generator=generator, device="cpu"))
        return call, adamw.step(*call.with_own_outputs())


ADAMW = _AdamW("adamw", [cuda.KERNEL, torch_kernel("reference_adamw", adamw.step)], f"{__name__}.contract")
