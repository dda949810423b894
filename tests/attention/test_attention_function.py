"""`float8.scaled_dot_product_attention` against torch's."""

import math

import pytest
import torch
from support import relative_error
from torch.nn.functional import scaled_dot_product_attention as in_torch

import float8
from float8 import scaled_dot_product_attention as in_fp8
from float8.contract.resources import TARGETS
from float8.kernels import proof
from float8.kernels.runtime.device import Device, describe
from float8.kernels.sdpa import SDPA
from float8.kernels.sdpa.problem import Sdpa
from float8.kernels.specs import specs_of


@pytest.fixture(autouse=True)
def kernels_take_short_calls_too(monkeypatch):
    monkeypatch.setenv("FLOAT8_DISABLED_KERNELS", "torch_attention")
    float8.kernels.registry.cached_plan.cache_clear()
    yield
    float8.kernels.registry.cached_plan.cache_clear()


def tokens(device="cpu", queries=200, keys=300, heads=2, key_heads=2, batch=2, size=64, dtype=torch.bfloat16):
    shapes = (heads, queries), (key_heads, keys), (key_heads, keys)
    return [torch.randn(batch, length, each, size).to(device, dtype).transpose(1, 2) for each, length in shapes]


def padding(device, keys=300, lengths=(300, 170)):
    return (torch.arange(keys) < torch.tensor(lengths)[:, None, None, None]).to(device)


CALLS = {
    "cross": lambda device: (tokens(device), {}),
    "fp16 with a scale": lambda device: (tokens(device, size=128, dtype=torch.float16), {"scale": 0.05}),
    "causal": lambda device: (tokens(device), {"is_causal": True}),
    "grouped": lambda device: (tokens(device, heads=6), {"enable_gqa": True}),
    "padded": lambda device: (tokens(device), {"attn_mask": padding(device)}),
    "expanded mask": lambda device: (tokens(device), {"attn_mask": padding(device).expand(2, 2, 200, 300)}),
    "window": lambda device: (
        tokens(device),
        {"attn_mask": torch.ones(200, 300, device=device).bool().tril(90).triu()},
    ),
    "contiguous": lambda device: ([each.contiguous() for each in tokens(device)], {}),
    "fused": lambda device: (torch.randn(2, 130, 3, 2, 64).to(device, torch.bfloat16).permute(2, 0, 3, 1, 4), {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_is_close_to_torch_and_keeps_the_layout(name, device):
    arguments, options = CALLS[name](device)
    out = in_fp8(*arguments, **options)
    assert 0.005 < relative_error(out, in_torch(*arguments, **options)) < 0.039
    assert out.dtype == arguments[0].dtype
    assert (out if name == "contiguous" else out.transpose(1, 2)).is_contiguous()
    assert torch.equal(out, in_fp8(*arguments, **options))
    assert float8.explain(*arguments, **options).kernel != "torch_attention"


def test_offsets_and_outliers_in_the_keys_cost_little(device):
    query, key, value = tokens(device, 128, 4608, batch=1, size=128, dtype=torch.float32)
    query, key, value = (x + spread * x[:, :, :1] for x, spread in ((query, 0.5), (key, 1), (value, 0.1)))
    query[..., ::32] *= 4
    key[..., ::32] += 20
    arguments = [each.bfloat16() for each in (query, key, value)]
    assert relative_error(in_fp8(*arguments), in_torch(*(each.float() for each in arguments))) < 0.016


@pytest.mark.parametrize("outlier", [10, 100])
def test_a_huge_key_does_not_spoil_those_that_share_its_scale(outlier, device):
    query, key, value = tokens(device, 2048, 2048, heads=1, key_heads=1, batch=1, size=128)
    key[:, :, 127] *= outlier
    expected = in_torch(2 * query.float(), key.float(), value.float(), is_causal=True)
    assert relative_error(in_fp8(2 * query, key, value, is_causal=True)[:, :, :127], expected[:, :, :127]) < 0.04


def test_scores_that_overflow_give_nan(device):
    _, key, value = tokens(device)
    assert in_fp8(1e19 * key, 1e19 * key, value).isnan().all()


def test_the_error_does_not_grow_with_the_keys(device):
    def error(keys):
        arguments = tokens(device, 128, keys, heads=1, key_heads=1, batch=1)
        return relative_error(in_fp8(*arguments), in_torch(*(each.float() for each in arguments)))

    assert error(200_000) < 1.15 * error(2000)


@pytest.mark.parametrize("scale", [1e4, 1e7, 1e20])
def test_huge_scores_pick_the_best_key(scale, device):
    _, key, value = tokens(device)
    assert relative_error(in_fp8(key, key, value, scale=scale), value) < 0.03


def test_the_largest_values_do_not_overflow(device):
    query, key, value = tokens(device, keys=200, dtype=torch.float16)
    value.fill_(torch.finfo(torch.float16).max)
    assert relative_error(in_fp8(query * 3, key, value), value) < 0.01


def test_padding_changes_no_real_token(device):
    query, key, value = tokens(device)
    options = {"attn_mask": padding(device)}
    expected = in_fp8(query, key, value, **options)
    query[1, :, 170:], key[1, :, 170:], value[1, :, 170:] = 1e4, math.nan, math.inf
    assert torch.equal(in_fp8(query, key, value, **options)[:, :, :170], expected[:, :, :170])


def test_a_row_that_sees_nothing_gives_zeros(device):
    mask = torch.ones(200, 300, dtype=torch.bool, device=device)
    mask[7] = False
    arguments = tokens(device)
    assert not in_torch(*(each.cpu() for each in arguments), mask.cpu())[:, :, 7].any()
    out = in_fp8(*arguments, mask)
    assert not out[:, :, 7].any() and out[:, :, 8].any(-1).all()


LEFT_TO_TORCH = {
    "a head size of 64 or 128": lambda: (tokens(size=32), {}),
    "fewer than 128": lambda: (tokens(queries=1), {}),
    "no dropout": lambda: (tokens(), {"dropout_p": 0.5}),
    "positive scale": lambda: (tokens(), {"scale": -0.1}),
    "is boolean": lambda: (tokens(), {"attn_mask": torch.randn(200, 300).bfloat16()}),
    "all heads share": lambda: (tokens(), {"attn_mask": torch.rand(2, 2, 200, 300) < 0.5}),
    "each key": lambda: (tokens(), {"attn_mask": torch.rand(200, 1) < 0.5}),
    "no gradient": lambda: ([each.requires_grad_() for each in tokens()], {}),
    "plain tensors": lambda: ([each[0] for each in tokens()], {}),
    "enable_gqa": lambda: (tokens(key_heads=1), {}),
    "bfloat16 or float16": lambda: (tokens(dtype=torch.float64), {}),
    "not empty": lambda: (tokens(batch=0), {}),
}


@pytest.mark.parametrize("reason", LEFT_TO_TORCH)
def test_other_calls_get_the_result_of_torch_and_explain_says_why(reason):
    arguments, options = LEFT_TO_TORCH[reason]()
    with torch.random.fork_rng():
        expected = in_torch(*arguments, **options)
    out = in_fp8(*arguments, **options)
    assert torch.equal(out, expected) and out.requires_grad == expected.requires_grad
    explanation = float8.explain(*arguments, **options)
    assert explanation.kernel == "torch_attention" and reason in explanation.refusals["sm90_attention"]


@pytest.mark.parametrize(
    "call",
    [
        lambda: (tokens(heads=4), {}),
        lambda: (tokens(heads=3), {"enable_gqa": True}),
        lambda: (tokens(), {"attn_mask": torch.ones(199, 300).bool()}),
        lambda: (tokens(), {"attn_mask": torch.ones(3, 1, 1, 300).bool()}),
        lambda: ([*tokens()[:2], tokens(dtype=torch.float16)[2]], {}),
    ],
)
def test_a_wrong_call_gets_the_error_of_torch(call):
    arguments, options = call()
    with pytest.raises(RuntimeError) as expected:
        in_torch(*arguments, **options)
    with pytest.raises(RuntimeError) as actual:
        in_fp8(*arguments, **options)
    assert str(actual.value) == str(expected.value)


def test_the_operator_checks_its_own_arguments():
    query, key, value = tokens()
    with pytest.raises(RuntimeError, match="an entry for each key"):
        torch.ops.float8.attention(query, key, value, torch.ones(1, 1, 7).bool(), False, None)


def test_autocast_only_casts_the_arguments(device):
    query, key, value = tokens(device)
    with torch.autocast(device, torch.bfloat16):
        out = in_fp8(query.float(), key.float(), value)
    assert torch.equal(out, in_fp8(query, key, value))


def test_it_compiles_whole_for_any_length(device):
    def attend(query, key, value, mask):
        return in_fp8(query, key, value, mask).transpose(1, 2).flatten(2) * 2

    compiled = torch.compile(attend, fullgraph=True, dynamic=True)
    for queries, keys in (200, 300), (150, 260):
        arguments = *tokens(device, queries, keys), padding(device, keys).expand(2, 2, queries, keys)
        with torch.compiler.set_stance("default" if queries == 200 else "fail_on_recompile"):
            assert torch.equal(compiled(*arguments), attend(*arguments))


@pytest.mark.parametrize("heads", [1, 2])
def test_an_export_with_an_expanded_mask_follows_any_later_mask(heads):
    class Attention(torch.nn.Module):
        def forward(self, query, key, value, mask):
            return in_fp8(query, key, value, mask)

    arguments, mask = tokens(), torch.rand(2, heads, 200, 300) < 0.5
    program = torch.export.export(Attention(), (*arguments, padding("cpu").expand_as(mask)))
    assert torch.equal(program.module()(*arguments, mask), in_fp8(*arguments, mask))


@pytest.mark.gpu
def test_a_cuda_graph_reads_new_tokens_and_masks():
    arguments = *tokens("cuda"), padding("cuda")
    in_fp8(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = in_fp8(*arguments)
    for old, new in zip(arguments, (*tokens("cuda"), padding("cuda", lengths=(140, 299))), strict=True):
        old.copy_(new)
    graph.replay()
    assert torch.equal(out, in_fp8(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", SDPA.kernels[:3], ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("name", ["cross", "causal", "padded", "window"])
def test_a_kernel_passes_its_proof(kernel, name):
    arguments, options = CALLS[name]("cuda")
    problem = specs_of(float8.ops.attention_call(*float8.attention.function._operator_arguments(*arguments, **options)))
    if reason := kernel.refusal(problem):
        pytest.skip(reason)
    assert proof.failure(SDPA, kernel, problem) is None


CARDS = {target.capability: target for target in TARGETS} | {
    "RTX 3090": Device(torch.device("cuda", 0), 86, 82, 1695, 0.936e6, is_geforce=True),
    "RTX 4090": Device(torch.device("cuda", 0), 89, 128, 2520, 1.008e6, is_geforce=True),
    "T4": Device(torch.device("cuda", 0), 75, 40),
    "Apple": describe(torch.device("mps")),
}


@pytest.mark.parametrize(
    ("card", "length", "kernel"),
    [
        (90, 32760, "sm90_attention"),
        (90, 4608, "sm90_attention"),
        (90, 512, "torch_attention"),
        ("RTX 4090", 4608, "cuda_mma_attention"),
        ("RTX 3090", 4608, "cuda_mma_mixed_attention"),
        ("RTX 3090", 128, "torch_attention"),
        (100, 32760, "torch_attention"),
        ("T4", 32760, "torch_attention"),
        ("Apple", 32760, "torch_attention"),
    ],
)
def test_the_choice_on_each_card(card, length, kernel, monkeypatch):
    monkeypatch.delenv("FLOAT8_DISABLED_KERNELS")
    each = torch.zeros(128, dtype=torch.bfloat16).expand(1, 24, length, 128)
    assert SDPA.ranked(specs_of(Sdpa(each, each, each), CARDS[card]))[0].name == kernel
