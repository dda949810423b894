"""What the tests of kernels share: ways to reach one kernel past the cache of plans, and a device without fp8."""

import torch
from support import FP8_DTYPES
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from float8.kernels.gemm import MATMUL
from float8.kernels.gemm.problem import Operands
from float8.kernels.registry import OPERATIONS
from float8.kernels.runtime.device import describe
from float8.kernels.specs import specs_of
from float8.tensor.matmul import linear_operands

CPU = describe(torch.device("cpu"))


def named(name):
    return next(kernel for operation in OPERATIONS for kernel in operation.kernels if kernel.name == name)


def operands_of(x, w, bias=None):
    weight, input_scale, options = linear_operands(w)
    return Operands(x, (weight,), (bias,), input_scale, options=options)


def matmul_of(operands, device=None):
    return MATMUL.describe(specs_of(operands, device))


def run_cast(kernel, call, device=None):
    return kernel.plan(specs_of(call, device))(call)


class NoFp8Arithmetic(TorchDispatchMode):
    """As on MPS, an fp8 tensor can only be viewed."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.is_view or not any(getattr(leaf, "dtype", None) in FP8_DTYPES for leaf in tree_leaves(args)), op
        return op(*args, **kwargs or {})
