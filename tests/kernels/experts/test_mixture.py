"""From routed tokens to summed outputs, against float64 and against the same steps one by one."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, exact, relative_error, weight

from float8 import Float8Tensor, ops
from float8.kernels.experts import mixture, steps
from float8.kernels.experts.problems import Activate, Experts, Mixture
from float8.kernels.gemm.contract.speeds import weight_spec
from float8.kernels.gemm.problem import MatmulOptions
from float8.kernels.registry import cached_plan
from float8.kernels.runtime.cuda import compiler
from float8.kernels.runtime.device import Device
from float8.kernels.specs import TensorSpec
from float8.reference import routing

HIDDEN, WIDTH, EXPERTS, TOP_K = 272, 144, 8, 2
experts_op, grouped_op = torch.ops.float8._experts.default, torch.ops.float8._grouped_experts.default


def stacks(device, dtype=torch.bfloat16, gated=True, **recipe):
    options = {"dtype": dtype, "device": device, **recipe}
    up, down = weight(EXPERTS, WIDTH << gated, HIDDEN, **options), weight(EXPERTS, HIDDEN, WIDTH, **options)
    if up.input_scale is not None:
        up.input_scale.mul_(torch.arange(1, EXPERTS + 1, device=device))
        down.input_scale.mul_(torch.arange(1, EXPERTS + 1, device=device) * 4)
    return up.mul_(0.1), down, *(torch.randn(w.shape[:2]).to(device, dtype) for w in (up, down))


def routed(tokens, device, dtype=torch.bfloat16):
    ids = torch.rand(tokens, EXPERTS).topk(TOP_K).indices
    return torch.randn(tokens, HIDDEN).to(device, dtype), ids.to(device), torch.rand(tokens, TOP_K).to(device)


def fused(inputs, layer, function="silu", gated=True):
    return experts_op(*inputs, *layer, False, function, gated)


def in_float64(inputs, layer, function="silu", gated=True):
    (x, ids, weights), (up, down, up_bias, down_bias) = inputs, layer
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(EXPERTS):
        hidden = F.linear(x.double(), exact(up)[expert], up_bias[expert].double())
        hidden = routing.FUNCTIONS[function](hidden[:, :WIDTH]) * (hidden[:, WIDTH:] if gated else 1)
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        total += share * F.linear(hidden, exact(down)[expert], down_bias[expert].double())
    return total


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("granularity", ["row", "tensor", "block"])
@pytest.mark.parametrize("activations", ["none", "auto", "dynamic", "static"])
def test_every_recipe_and_size(device, dtype, granularity, activations):
    layer = stacks(device, dtype, granularity=granularity, activations=activations)
    for tokens in 1, 2, 37, 2500 if device == "cuda" else 100:
        x, ids, weights = inputs = routed(tokens, device, dtype)
        actual = fused(inputs, layer)
        is_rounded = activations in ("dynamic", "static") or (activations == "auto" and tokens > 100)
        assert relative_error(actual, in_float64(inputs, layer)) < (0.08 if is_rounded else 0.008)
        assert_equal(fused(inputs, layer), actual)
        if tokens > 2 and (is_rounded or tokens > 100 or device == "cpu"):  # the others may meet another kernel
            rows, positions, offsets = ops.sort_rows(x, ids, EXPERTS)
            rows = grouped_op(rows, offsets, layer[0], layer[2], False)
            rows = steps.ACTIVATE(Activate(rows, routing.Activation("silu", gated=True)))
            rows = grouped_op(rows, offsets, layer[1], layer[3], False)
            assert_equal(ops.weighted_sum(rows, weights, positions), actual)


@pytest.mark.parametrize("function", routing.FUNCTIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_every_activation(device, function, gated):
    layer, inputs = stacks(device, gated=gated, activations="none"), routed(9, device)
    assert relative_error(fused(inputs, layer, function, gated), in_float64(inputs, layer, function, gated)) < 0.008


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("activations", ["none", "dynamic"])
@pytest.mark.parametrize("choices", [(3, 3), (7, EXPERTS), (-1, 2**40)], ids=str)
def test_one_expert_takes_all_and_ids_past_the_last_add_nothing(device, tokens, activations, choices):
    layer, (x, ids, weights) = stacks(device, activations=activations), routed(tokens, device)
    inputs = x, torch.tensor(choices, device=device).expand_as(ids), weights
    expected = in_float64(inputs, layer)
    assert (fused(inputs, layer) - expected).norm() <= (0.08 if activations == "dynamic" else 0.008) * expected.norm()


@pytest.mark.parametrize("tokens", [2, 300])
@pytest.mark.parametrize("activations", ["none", "dynamic"])
def test_a_nan_reaches_only_its_own_token(device, tokens, activations):
    layer, inputs = stacks(device, activations=activations, granularity="block"), routed(tokens, device)
    expected = fused(inputs, layer)
    inputs[0][1, 5] = expected[1] = torch.nan
    assert_equal(fused(inputs, layer), expected)


def test_stacks_with_different_recipes_no_tokens_and_float32(device):
    layer, inputs = stacks(device, torch.float32, activations="none"), routed(9, device, torch.float32)
    mixed = layer[0], weight(EXPERTS, HIDDEN, WIDTH, granularity=(16, 16), device=device), *layer[2:]
    for each in layer, mixed:
        assert relative_error(fused(inputs, each), in_float64(inputs, each)) < 1e-5
        assert fused([tensor[:0] for tensor in inputs], each).shape == (0, HIDDEN)


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_repeat_reads_its_own_tensors_and_is_planned_again_only_for_another_layout(device, tokens, monkeypatch):
    first, second, inputs = (
        stacks(device, activations="none"),
        stacks(device, activations="none"),
        routed(tokens, device),
    )
    fused(inputs, first)
    with monkeypatch.context() as patch:
        patch.setattr(mixture.MIXTURE, "choose", None)
        assert relative_error(fused(inputs, second), in_float64(inputs, second)) < 0.008
    down = second[1]
    wider = torch.cat([down.qdata.view(torch.uint8)] * 2, dim=-1).view(down.qdata.dtype)
    strided = Float8Tensor(wider[..., :WIDTH], down.scale, down.recipe, down.dtype)
    assert_equal(fused(inputs, (second[0], strided, *second[2:])), fused(inputs, second))


@pytest.mark.parametrize("block", [(1, 0), (128, 128)])
@pytest.mark.parametrize("tokens", [16, 128, 256, 384])
def test_hopper_fuses_qwens_experts_up_to_24_rows_each(block, tokens, monkeypatch):
    monkeypatch.setattr(compiler, "nvrtc_refusal", lambda capability: None)
    x = TensorSpec((tokens, 2048), (2048, 1), torch.bfloat16, Device(torch.device("cuda", 0), 90, 132))
    up, down = (Experts(weight_spec(x, block, 128, *sizes)) for sizes in ((1536, 2048), (2048, 768)))
    choices = x.new(tokens, 8, dtype=torch.int64), x.new(tokens, 8)
    problem = Mixture(x, *choices, up, down, routing.Activation("silu", gated=True), MatmulOptions("auto"))
    assert mixture.MIXTURE.ranked(problem)[0].name == "sm90_feed_forward"


def test_what_does_not_fit_is_refused(device):
    layer, (x, ids, weights) = stacks(device), routed(9, device)
    fused((x, ids, weights), layer)
    with pytest.raises(RuntimeError, match=r"need choices \[tokens, top_k\] there, not \[8, 2\]"):
        fused((x, ids[1:], weights), layer)
    with pytest.raises(RuntimeError, match="does not lead from experts"):
        fused((x, ids, weights), layer, gated=False)
    with pytest.raises(RuntimeError, match=r"bias must be \[8, 288\]"):
        fused((x, ids, weights), (*layer[:2], layer[2][:1], None))


@pytest.mark.gpu
@pytest.mark.parametrize("granularity", ["row", "tensor", "block"])
def test_one_launch_gives_the_bytes_of_the_steps_that_stand_in_for_it(granularity, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm90")
    layer, inputs = stacks("cuda", granularity=granularity, activations="none"), routed(37, "cuda")
    results, launched = [], []
    for disabled in "sm90_feed_forward,*_dequant_gemm,cuda_grouped_*", "cuda_grouped_*":  # those sum in other orders
        monkeypatch.setenv("FLOAT8_DISABLED_KERNELS", disabled)
        cached_plan.cache_clear()
        with torch.profiler.profile() as profile:
            results.append(fused(inputs, layer))
            torch.cuda.synchronize()
        launched.append("sm90_feed_forward" in {event.name for event in profile.events()})
    cached_plan.cache_clear()
    assert launched == [False, True]
    assert_equal(*results)


def test_one_compiled_graph_serves_every_number_of_tokens(device, fresh_compiler):
    layer = stacks(device)
    compiled = torch.compile(lambda *inputs: fused(inputs, layer), fullgraph=True, dynamic=True)
    for tokens in 3, 40, 200:
        inputs = routed(tokens, device)
        with torch.compiler.set_stance("default" if tokens == 3 else "fail_on_recompile"):
            assert_equal(compiled(*inputs), fused(inputs, layer))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 600])
@pytest.mark.parametrize("activations", ["auto", "dynamic", "static"])
def test_a_cuda_graph_follows_new_routing_and_nothing_waits_for_the_host(tokens, activations):
    layer, inputs = stacks("cuda", activations=activations), routed(tokens, "cuda")
    fused(inputs, layer)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fused(inputs, layer)
    for old, new in zip(inputs, routed(tokens, "cuda"), strict=True):
        old.copy_(new)
    graph.replay()
    if torch.cuda.get_device_capability() == (9, 0):
        torch.cuda.set_sync_debug_mode("error")
    try:
        expected = fused(inputs, layer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert relative_error(out, expected) < 0.01
