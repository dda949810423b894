"""Runs one entry of torch's OpInfo database on fp8 tensors and on their dense twins, and says how they differ.

Importing the database changes torch's global settings, so only a worker process calls these functions.
"""

import faulthandler
import functools
import random
import warnings
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import float8
from float8 import Float8Tensor, Recipe
from float8.tensor.dense_view import DenseView
from float8.tensor.wrapper import Wrapper


class Outcome(NamedTuple):
    comparisons: int
    differences: list[str]


class Inapplicable(Exception):
    """torch refuses the dense twin, so there is no right result."""


@functools.cache
def database():
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    return {op.full_name: op for op in op_db}


def names(device):
    return sorted(name for name, op in database().items() if op.supports_dtype(torch.float32, device))


def dtype_for(op):
    """Attention's samples saturate the softmax, whose float32 gradient then depends on the order of a product's sums."""
    return torch.float64 if op.name == "nn.functional.multi_head_attention_forward" else torch.float32


def is_quantizable(value, dtype):
    is_plain = type(value) is torch.Tensor and value.layout == torch.strided
    return is_plain and value.dtype == dtype and bool(value.isfinite().all())


class Case:
    """A sample, which of its tensors are fp8, and how they are stored."""

    def __init__(self, sample, arguments, chosen, granularity, storage):
        self.leaves, self.structure = tree_flatten(arguments)
        self.sample, self.storage, self.recipe = sample, storage, Recipe(granularity, "none")
        self.weights = {i: self._quantized(self.leaves[i]) for i in chosen}
        self.description = f"{sample.summary()}, fp8 at {chosen}, {granularity=}, {storage=}"

    def _quantized(self, tensor):
        if tensor.ndim < 2:
            return float8.quantize(tensor.reshape(1, -1), self.recipe)
        if self.storage == "convolution" and tensor.numel():
            return float8.quantize(tensor.flatten(1), self.recipe).view(tensor.shape)
        return float8.quantize(tensor.mT if self.storage == "transposed" else tensor, self.recipe)

    def _as_given(self, stored, tensor):
        """With fewer than two dimensions, that is a view with no fp8 form."""
        return stored.view(tensor.shape) if tensor.ndim < 2 else stored.mT if self.storage == "transposed" else stored

    def run(self, function, in_fp8, trained=lambda position: False):
        """Calls the function on new copies. Returns its results, and the tensors behind the float inputs."""
        leaves, bases = list(self.leaves), []
        with torch.inference_mode(False), torch.enable_grad():
            for i, leaf in enumerate(self.leaves):
                if i in self.weights:
                    w = self.weights[i]
                    bases.append((w.clone() if in_fp8 else w.dequantize()).requires_grad_(trained(i)))
                    leaves[i] = self._as_given(bases[-1], leaf)
                elif isinstance(leaf, torch.Tensor):
                    leaves[i] = leaf.detach().clone()
                    if is_quantizable(leaf, self.leaves[min(self.weights)].dtype):
                        bases.append(leaves[i].requires_grad_(trained(i)))
        first, args, kwargs = tree_unflatten(leaves, self.structure)
        torch.manual_seed(0)
        try:
            return tree_leaves(function(first, *args, **kwargs)), bases
        except Exception as error:
            if in_fp8:
                raise
            raise Inapplicable from error


def dense(value):
    if isinstance(value, Wrapper):
        return value.dequantize()
    return value.to_dense() if isinstance(value, torch.Tensor) else value


def assert_close(actual, expected):
    """Allows only for another order of float32 sums."""
    actual, expected = dense(actual), dense(expected)
    if not isinstance(expected, torch.Tensor | float | complex):
        assert actual == expected, f"{actual} is not {expected}"
        return
    size = torch.as_tensor(expected).detach().to(torch.complex128).abs().nan_to_num(0, 0)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4 * largest(size), equal_nan=True)


def assert_rounded_once(actual, expected):
    """Either neighbour in e4m3 is at most 1/8 away, and the subnormals are 2^-9 of a scale apart."""
    torch.testing.assert_close(dense(actual), expected, rtol=1 / 8, atol=largest(expected.abs()) * 2**-15)


def largest(tensor):
    return tensor.max().item() if tensor.numel() else 0


def shares_memory(result, base):
    def address(tensor):
        tensor = tensor._source if isinstance(tensor, DenseView) else tensor
        return (tensor.qdata if isinstance(tensor, Float8Tensor) else tensor).untyped_storage().data_ptr()

    return address(result) == address(base)


def layout(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def check_forward(op, case):
    expected, twins = case.run(op, False)
    actual, bases = case.run(op, True)
    _, originals = case.run(lambda *args, **kwargs: None, False)
    # Some ops write to an argument, as batch_norm does to its statistics, and may return it.
    is_written = [not torch.equal(*pair) for pair in zip(twins, originals, strict=True)]
    for base, twin, written in zip(bases, twins, is_written, strict=True):
        (assert_rounded_once if written and isinstance(base, Wrapper) else assert_close)(base, twin)
    for result, right in zip(actual, expected, strict=True):
        if "empty" in op.name:  # its values are arbitrary
            assert (result.shape, result.dtype) == (right.shape, right.dtype)
        elif any(is_written) and isinstance(result, Wrapper):
            assert_rounded_once(result, right)
        else:
            assert_close(result, right)
        if isinstance(right, torch.Tensor) and right.layout == torch.strided and right.numel():
            aliases = [shares_memory(result, base) for base in bases]
            assert aliases == [shares_memory(right, twin) for twin in twins], f"aliases the inputs {aliases}"
            if any(aliases) or isinstance(result, Wrapper):
                assert layout(result) == layout(right), f"has strides {result.stride()}, not {right.stride()}"


def check_in_place(op, case):
    if op.inplace_variant is None or case.sample.broadcasts_input:
        raise Inapplicable
    _, twins = case.run(op.inplace_variant, False)
    can_be_stored = all(twin.isfinite().all() for twin in twins)
    try:
        _, bases = case.run(op.inplace_variant, True)
    except ValueError as error:
        if can_be_stored or "holds NaN or inf" not in str(error):
            raise
        return
    for base, twin in zip(bases, twins, strict=True):
        (assert_rounded_once if isinstance(base, Wrapper) else assert_close)(base, twin)


def check_backward(op, case, trains_fp8):
    def backward(*args, **kwargs):
        results = tree_leaves(case.sample.output_process_fn_grad(op(*args, **kwargs)))
        results = [result.to_dense() for result in results if getattr(result, "requires_grad", False)]
        torch.manual_seed(1)
        sum((result * torch.randn(result.shape).to(result.device)).sum().real for result in results).backward()

    def trained(position):
        return trains_fp8 or position not in case.weights

    if not op.supports_autograd:
        raise Inapplicable
    (_, twins), (_, bases) = (case.run(backward, in_fp8, trained) for in_fp8 in (False, True))
    for base, twin in zip(bases, twins, strict=True):
        assert_close(base.grad, twin.grad)


CHECKS = {
    "forward": torch.no_grad()(check_forward),
    "forward in inference mode": torch.inference_mode()(check_forward),
    "in place": torch.no_grad()(check_in_place),
    "in place in inference mode": torch.inference_mode()(check_in_place),
    "backward": functools.partial(check_backward, trains_fp8=True),
    "backward past frozen weights": functools.partial(check_backward, trains_fp8=False),
}


def storages(tensors):
    if any(tensor.shape[:-2].numel() > 200 for tensor in tensors):
        return ["convolution"]  # as experts, they would be dequantized one matrix at a time
    return ["plain", "transposed", "convolution"][: max(1, *(tensor.ndim for tensor in tensors))]


def cases(op, device, most):
    """Each sample with all of its float tensors in fp8, with only the first, and with only the others."""
    choices, plans = random.Random(op.full_name), []
    for sample in op.sample_inputs(device, dtype_for(op)):
        # Some generators write to a sample after they have yielded it.
        arguments = tree_map_only(torch.Tensor, torch.clone, (sample.input, sample.args, sample.kwargs))
        leaves = tree_leaves(arguments)
        floats = tuple(i for i, leaf in enumerate(leaves) if is_quantizable(leaf, dtype_for(op)))
        for chosen in sorted({floats, floats[:1], floats[1:]} - {()}):
            for storage in storages([leaves[i] for i in chosen]):
                plans.append((sample, arguments, chosen, choices.choice(["row", "tensor", (2, 3)]), storage))
    return (Case(*plan) for plan in (plans if most is None else choices.sample(plans, min(most, len(plans)))))


def compare(name, device, most_cases):
    faulthandler.enable()
    op, comparisons, differences = database()[name], 0, []
    torch.manual_seed(0)
    for case in cases(op, device, most_cases):
        for check, run in CHECKS.items():
            try:
                run(op, case)
            except Inapplicable:
                continue
            except Exception as error:  # noqa: BLE001
                differences.append(f"{check}: {type(error).__name__}: {error}\nwith {case.description}")
            comparisons += 1
    torch.ones((), device=device).item()  # raises if an op has broken the device, which would make all twins raise
    return Outcome(comparisons, differences)
