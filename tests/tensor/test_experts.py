"""Grouped products with stacked experts."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import GRANULARITIES, relative_error, weight

from float8 import ops
from float8.kernels.gemm import grouped
from float8.kernels.runtime.cuda.launch import Launch


def rows_of(counts, device):
    offsets = torch.tensor(counts, device=device).cumsum(0).int()
    return offsets, [expert for expert, count in enumerate(counts) for _ in range(count)]


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("activations", ["none", "dynamic", "static"])
@pytest.mark.parametrize("counts", [(3, 0, 7, 0), (0, 1, 0, 1), (0, 0, 0, 0)])
@pytest.mark.parametrize("as_in_a_cuda_graph", [False, True])
def test_each_row_meets_its_expert(device, monkeypatch, granularity, activations, counts, as_in_a_cuda_graph):
    monkeypatch.setattr(grouped, "is_capturing", lambda device: as_in_a_cuda_graph)
    w = weight(4, 144, 160, granularity=granularity, activations=activations, device=device)
    offsets, owners = rows_of(counts, device)
    x = torch.randn(len(owners) + 1, 160, device=device)  # the last row has no expert
    expected = torch.stack([*(F.linear(row, w[e]) for row, e in zip(x, owners, strict=False)), x.new_zeros(144)])
    torch.testing.assert_close(
        torch._grouped_mm(x, w.mT, offsets), expected, rtol=0, atol=3e-3 * expected.abs().max().item()
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_the_gradient_reaches_the_input(device, fresh_compiler, compiled):
    w = weight(4, 144, 160, granularity="block", activations="dynamic", dtype=torch.bfloat16, device=device)
    offsets, owners = rows_of((3, 0, 7, 2), device)
    x, grad = (torch.randn(12, size).to(device, torch.bfloat16) for size in (160, 144))

    def product(x):
        return F.grouped_mm(x, w.mT, offs=offsets)

    product = torch.compile(product, backend="aot_eager", fullgraph=True) if compiled else product
    product(x.requires_grad_()).backward(grad)
    expected = torch.einsum("mn,mnk->mk", grad.float(), w.dequantize(torch.float32)[owners])
    assert relative_error(x.grad, expected) < 0.005


@pytest.mark.gpu
@pytest.mark.parametrize("granularity", ["row", "block", (1, 32)], ids=str)
def test_on_hopper_the_gradient_takes_one_launch(granularity):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper")
    w = weight(4, 256, 160, granularity=granularity, dtype=torch.bfloat16, device="cuda")
    offsets, owners = rows_of((30, 0, 7, 2), "cuda")
    x, grad = (torch.randn(39, size).to("cuda", torch.bfloat16) for size in (160, 256))
    out = F.grouped_mm(x.requires_grad_(), w.mT, offs=offsets)
    with mock.patch.object(Launch, "__call__", autospec=True, side_effect=Launch.__call__) as launches:
        out.backward(grad)
    assert launches.call_count == 1
    assert relative_error(x.grad, torch.einsum("mn,mnk->mk", grad.float(), w.dequantize(torch.float32)[owners])) < 0.005


def test_the_operator_passes_opcheck():
    w, (offsets, _) = weight(2, 8, 16), rows_of((1, 2), "cpu")
    arguments = (torch.randn(3, 16), offsets, w.qdata, w.scale, None, 1, 0, "auto", False, None)
    # The check of the schema compares inputs with allclose, which fp8 lacks.
    torch.library.opcheck(ops.grouped_linear, arguments, test_utils=("test_faketensor", "test_aot_dispatch_dynamic"))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 20])
def test_a_cuda_graph_follows_new_routing(rows):
    w = weight(4, 128, 256, dtype=torch.bfloat16, device="cuda")
    x, (offsets, _) = torch.randn(rows, 256).to("cuda", torch.bfloat16), rows_of((rows, 0, 0, 0), "cuda")
    torch._grouped_mm(x, w.mT, offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = torch._grouped_mm(x, w.mT, offsets)
    offsets.copy_(rows_of((0, 1, 0, rows - 1), "cuda")[0])
    graph.replay()
    assert relative_error(out, torch._grouped_mm(x, w.mT, offsets)) < 0.01
