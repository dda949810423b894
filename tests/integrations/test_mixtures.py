"""transformers' mixtures of experts, with each of its implementations that needs no kernel from the hub."""

import functools

import pytest
import torch
from architectures import build, dequantized, logits
from support import assert_equal

import float8
from float8 import Float8Tensor
from float8._compat._transformers import has_transformers
from float8.kernels import casts
from float8.kernels.gemm import MATMUL


@pytest.fixture
def bytes_read(monkeypatch):
    """The size of each fp8 matrix that reaches a product or is dequantized, from inside an operator too."""
    sizes, plan, dequantize = [], MATMUL.plan, casts.dequantize

    def counted(multiply, operands):
        if operands.offsets is None and operands.ids is None:  # a grouped product goes on to one for each expert
            sizes.extend(weight.qdata.numel() for weight in operands.weights)
        return multiply(operands)

    monkeypatch.setattr(MATMUL, "plan", lambda *args: functools.partial(counted, plan(*args)))
    monkeypatch.setattr(
        casts, "dequantize", lambda qdata, *args: sizes.append(qdata.numel()) or dequantize(qdata, *args)
    )
    return sizes


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "gpt_oss"])
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm", "auto"])
def test_transformers_reads_only_the_routed_experts(bytes_read, name, implementation):
    if implementation == "auto" and not has_transformers("5.27"):
        pytest.skip("transformers has this implementation from 5.27")
    model = build(name)
    model.set_experts_implementation(implementation)
    float8.quantize_(model, filter_fn=lambda module, name: name.endswith(".experts"))
    stacks = [parameter for parameter in model.parameters() if isinstance(parameter, Float8Tensor)]
    assert [len(stack) for stack in stacks] == [8, 8]
    logits(model, tokens=1)
    assert sum(bytes_read) == sum(stack.numel() for stack in stacks) * 2 // 8
    torch.testing.assert_close(logits(model), logits(dequantized(model)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("implementation", ["batched_mm", "grouped_mm"])
def test_compiled_transformers_reads_only_the_routed_experts(bytes_read, fresh_compiler, dtype, implementation):
    model = build("mixtral").to(dtype)
    model.set_experts_implementation(implementation)
    float8.quantize_(model)
    layer = model.model.layers[0].mlp.experts
    inputs = (torch.randn(1, 64, dtype=dtype), torch.tensor([[5, 2]]), torch.rand(1, 2, dtype=dtype))
    with torch.no_grad():
        actual = torch.compile(layer, backend="aot_eager", fullgraph=True)(*inputs)
        assert sum(bytes_read) == 2 * 3 * 64 * 96
        assert_equal(actual, layer(*inputs))
