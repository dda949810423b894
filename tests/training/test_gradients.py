"""`set_gradients`: autograd gives the reference's products, and the setting stays with its model and its run."""

import copy
import io
import pickle
from dataclasses import replace
from unittest import mock

import accelerate
import peft
import pytest
import torch
import torch.nn.functional as F
from architectures import build
from denoisers import OFFLOADS, fp8_flux, run_flux, streams_on_the_cpu
from planning import matmul_of, operands_of
from support import E4M3, E5M2, FNUZ, assert_equal, exact, relative_error, weight
from torch import func, nn
from torch._dynamo.testing import AotEagerAndRecordGraphs, CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import float8
from float8 import Recipe, ops
from float8.compile import linear as fused
from float8.kernels.gemm import MATMUL, precompile
from float8.kernels.gradients import QUANTIZE_COLUMNS, QUANTIZE_SCALED_ROWS, TRANSPOSE
from float8.kernels.gradients.cuda.limits import layout_refusal
from float8.kernels.gradients.problems import QuantizeColumns, QuantizeScaledRows, Transpose
from float8.kernels.runtime.device import Device
from float8.kernels.specs import specs_of
from float8.reference import gradients as reference
from float8.tensor.matmul import linear_operands

# Rounding an operand to e4m3 moves a product by about 2.6%, and 16 bits move it by far less than the lower bound.
ROUNDED = 0.01, 0.05


def in_fp8(w, requires_grad=True):
    holder = nn.ParameterList([nn.Parameter(w, requires_grad)])
    float8.set_gradients(holder, "fp8")
    return holder[0]


def gradients_of(out, inputs, grad):
    return torch.autograd.grad(out, inputs, grad.to(out.device, out.dtype))


def by_the_reference(grad, x, w):
    """The two gradients of F.linear(x, w), for matrices."""
    operand = linear_operands(w.detach())[0]
    return reference.input_gradient(grad, operand), reference.weight_gradient(grad, x.detach(), operand.qdata.dtype)


def assert_near(actual, expected):
    """They differ by the order of their sums, and by roundings to the dtype. Tensor cores keep fewer bits of a sum."""
    allowed = max(2 * torch.finfo(actual.dtype).eps / 3, 1e-3 if actual.is_cuda else 1e-6)
    assert actual.shape == expected.shape and relative_error(actual, expected) < allowed


def is_rounded(actual, unrounded):
    return ROUNDED[0] < relative_error(actual, unrounded) < ROUNDED[1]


@pytest.mark.parametrize("granularity", ["row", "tensor", "block", (3, 20), (1, 128), (3, 1000), (1000, 16)], ids=str)
def test_the_reference_rounds_each_operand_once(granularity):
    w = weight(272, 144, granularity=granularity)
    # Each token and each feature has a size of its own, so that a scale along the wrong axis would lose the small ones.
    x, sizes = torch.randn(37, 144) * 2.0 ** torch.randint(-30, 30, (144,)), 2.0 ** torch.randint(-30, 30, (272,))
    grad = torch.randn(37, 272)
    by_token = 2.0 ** torch.randint(-30, 30, (37, 1))
    grad_x = reference.input_gradient(grad * by_token, linear_operands(w)[0]) / by_token
    assert is_rounded(grad_x, grad.double() @ exact(w))
    grad_w, normal = reference.weight_gradient(grad * sizes, x, E4M3), sizes[:, None] * x.abs().amax(0)
    assert is_rounded(grad_w / normal, (grad * sizes).double().T @ x.double() / normal)


@pytest.mark.parametrize("granularity", ["row", "tensor", "block"])
def test_the_usual_weights_are_not_rounded_again(granularity):
    w = weight(272, 144, granularity=granularity)
    assert relative_error(reference.input_gradient(torch.eye(272), linear_operands(w)[0]), exact(w)) < 1e-6


@pytest.mark.parametrize(
    ("granularity", "activations", "fp8", "dtype"),
    [
        ("row", "auto", E4M3, torch.float32),
        ("row", "auto", E4M3, torch.bfloat16),
        ("row", "none", E5M2, torch.float16),
        ("tensor", "static", FNUZ, torch.float32),
        ("block", "dynamic", E4M3, torch.bfloat16),
        ((1, 32), "auto", E4M3, torch.bfloat16),
        ((3, 20), "auto", E4M3, torch.float64),
    ],
    ids=str,
)
@pytest.mark.parametrize("batch", [(), (3, 47)], ids=str)
def test_a_linear_layer_has_the_references_gradients(device, granularity, activations, fp8, dtype, batch):
    plain = weight(272, 160, granularity=granularity, activations=activations, fp8=fp8, dtype=dtype, device=device)
    x, bias = (torch.randn(shape).to(device, dtype).requires_grad_() for shape in ((*batch, 160), (272,)))
    w, grad = in_fp8(plain), torch.randn(*batch, 272).to(device, dtype)
    out = F.linear(x, w, bias)
    assert_equal(out, F.linear(x, plain, bias))
    grad_x, grad_w, grad_bias = gradients_of(out, (x, w, bias), grad)
    expected_x, expected_w = by_the_reference(grad.view(-1, 272), x.view(-1, 160), w)
    assert_near(grad_x, expected_x.view(x.shape))
    assert_near(grad_w, expected_w)
    assert_equal(grad_bias, grad.sum_to_size(272))
    # Neither gradient depends on whether the other is wanted.
    assert_equal(gradients_of(F.linear(x, in_fp8(plain, False)), x, grad)[0], grad_x)
    assert_equal(gradients_of(F.linear(x.detach(), w), w, grad)[0], grad_w)


def test_small_float16_gradients_survive_the_weights_scales(device):
    w, x = in_fp8(weight(64, 64, dtype=torch.float16, device=device), False), torch.randn(8, 64).to(device).half()
    grad = (1e-4 * torch.randn(8, 64)).to(device).half()
    (grad_x,) = gradients_of(F.linear(x.requires_grad_(), w), x, grad)
    assert_near(grad_x, by_the_reference(grad, x, w)[0])


@pytest.mark.parametrize("trains", [False, True])
def test_the_scale_of_a_row_of_zeros_does_not_matter(device, trains):
    fitted = float8.quantize(1e-4 * torch.randn(64, 64, device=device))
    qdata, scale = fitted.qdata.clone(), fitted.scale.clone()
    qdata.view(torch.uint8)[3], qdata.view(torch.uint8)[4] = 0, 0x80
    scale[3:5] = 1  # as other libraries store it
    w = in_fp8(float8.Float8Tensor(qdata, scale, fitted.recipe, fitted.dtype), trains)
    x, grad = torch.randn(8, 64, device=device, requires_grad=True), torch.randn(8, 64, device=device)
    assert is_rounded(gradients_of(F.linear(x, w), x, grad)[0], grad.double() @ exact(w))


@pytest.mark.parametrize("stride", [0, 1, 512])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_single_row_with_any_stride_has_a_contiguous_sample(stride, is_grouped):
    row = torch.ones(256).as_strided((1, 256), (stride, 1))
    rest = (row, torch.ones(1).int()) if is_grouped else (row[0],)
    problem = specs_of(QuantizeScaledRows(row, E4M3, *rest))
    for each in problem, problem.sample():
        assert layout_refusal(each.x, each.factors, each.offsets) is None


PRODUCTS = {
    "matmul": lambda x, w: (x @ w.T, w),
    "mm": lambda x, w: (x.mm(w.T), w),
    "addmm": lambda x, w: (torch.addmm(x.new_zeros(48), x, w.T), w),
    "over the outputs": lambda x, w: (x @ w, w.T),
    "with a slice": lambda x, w: (F.linear(x, w[5:21]), w[5:21]),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("granularity", ["row", "block"])
def test_other_spellings_of_a_product(device, name, granularity):
    x = torch.randn(5, 48, device=device, requires_grad=True)
    w = in_fp8(weight(48, 48, granularity=granularity, device=device))
    out, used = PRODUCTS[name](x, w)
    grad = torch.randn_like(out)
    expected_x, expected_used = by_the_reference(grad, x, used)
    grad_x, grad_w = gradients_of(out, (x, w), grad)
    assert_near(grad_x, expected_x)
    assert_near(grad_w, gradients_of(used, w, expected_used)[0])


@pytest.mark.parametrize("product", ["grouped_mm", "bmm", "matmul"])
@pytest.mark.parametrize("granularity", ["row", "block", (1, 32)], ids=str)
def test_stacked_experts(device, product, granularity):
    plain = weight(5, 144, 160, granularity=granularity, dtype=torch.bfloat16, device=device)
    w, counts = in_fp8(plain), torch.tensor([3, 0, 300, 128, 1] if product == "grouped_mm" else [7] * 5)
    ends, spare = counts.cumsum(0).tolist(), 2 if product == "grouped_mm" else 0
    x, grad = (torch.randn(ends[-1] + spare, size).to(device, torch.bfloat16) for size in (160, 144))
    grad[ends[-1] :] = torch.nan  # rows that no expert has may hold anything

    def multiply(w):
        if product == "grouped_mm":
            return F.grouped_mm(x, w.mT, offs=torch.tensor(ends, device=device).int())
        return getattr(torch, product)(x.view(5, 7, 160), w.mT).flatten(0, 1)

    expected = multiply(plain)
    x.requires_grad_()
    assert_equal(out := multiply(w), expected)
    grad_x, grad_w = gradients_of(out, (x, w), grad)
    assert not grad_x[ends[-1] :].any()
    for expert, rows in enumerate(map(slice, [0, *ends], ends)):
        if counts[expert]:
            expected_x, expected_w = by_the_reference(grad[rows], x[rows], w[expert])
            assert_near(grad_x[rows], expected_x)
            assert_near(grad_w[expert], expected_w)
        else:
            assert not grad_w[expert].any()


def test_no_tokens(device):
    x, w = torch.zeros(0, 32, device=device, requires_grad=True), in_fp8(weight(16, 32, device=device))
    F.linear(x, w).sum().backward()
    assert x.grad.shape == x.shape
    assert_equal(w.grad, torch.zeros(16, 32))


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_shows_in_its_token_and_its_row(device, fault):
    x, w = torch.randn(4, 32, device=device, requires_grad=True), in_fp8(weight(16, 32, device=device))
    grad = torch.randn(4, 16)
    grad[1, 2] = fault
    grad_x, grad_w = gradients_of(F.linear(x, w), (x, w), grad)
    assert [(~each.isfinite()).any(1).nonzero().tolist() for each in (grad_x, grad_w)] == [[[1]], [[2]]]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(64, 96), nn.Linear(64, 96), nn.Linear(96, 64, bias=False)

    def forward(self, x):
        x = 2 * x
        return self.down(self.gate(x).relu_() * self.up(x))


def block(device="cpu", dtype=torch.float32, precision="fp8", trains=True, recipe=None):
    torch.manual_seed(0)
    model = Block().to(device, dtype)
    float8.quantize_(model, recipe or Recipe())
    float8.set_gradients(model, precision)
    return model.requires_grad_(trains)


def step(model, function=None, tokens=21):
    """The gradients of the input, and of each weight that trains."""
    generator, first = torch.Generator().manual_seed(1), next(model.parameters())
    x, grad = (torch.randn(tokens, 64, generator=generator).to(first.device, first.dtype) for _ in range(2))
    model.zero_grad()
    out = (model if function is None else function)(x.requires_grad_())
    out.backward(grad.to(out.dtype))
    return [x.grad, *(each.grad for each in model.parameters() if each.ndim == 2 and each.requires_grad)]


def has_fp8_gradients(model):
    as_it_is = step(model)[0]
    float8.set_gradients(model, None)
    unrounded = step(model)[0]
    assert torch.equal(as_it_is, unrounded) or is_rounded(as_it_is, unrounded)
    return not torch.equal(as_it_is, unrounded)


@pytest.mark.parametrize("trains", [False, True])
def test_it_is_never_the_default_and_none_undoes_it(trains):
    model = block(trains=trains)
    torch.manual_seed(0)
    float8.quantize_(never := Block())
    expected = step(never.requires_grad_(trains))
    assert all(map(is_rounded, step(model), expected))
    float8.set_gradients(model, None)
    assert_equal(step(model), expected)


def test_it_touches_only_the_module_that_it_is_given():
    model, sharing = block(precision=None), block(precision=None)
    sharing.load_state_dict(model.state_dict(), assign=True)
    float8.set_gradients(model.gate, "fp8")
    expected, (_, gate, up, down) = step(block(precision=None)), step(model)
    assert is_rounded(gate, expected[1])
    assert_equal([up, down], expected[2:])
    assert_equal(step(sharing), expected)


def write(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.01)


def assign_data(model):
    for parameter, other in zip(model.parameters(), block(precision=None).parameters(), strict=True):
        parameter.data = other.data


def load_a_file(model, path):
    float8.save(block(precision=None), path)
    float8.load_(model, path)


def switch_loras(model):
    factors = {"lora_A": torch.randn(2, 96), "lora_B": torch.randn(64, 2)}
    float8.set_loras(model, [({f"down.{name}.weight": each for name, each in factors.items()}, 0.01)])


CHANGES = {
    "to": lambda model, path: model.to(torch.bfloat16).to("cpu").float(),
    "write": lambda model, path: write(model),
    "data": lambda model, path: assign_data(model),
    "load_state_dict": lambda model, path: model.load_state_dict(Block().state_dict()),
    "assign": lambda model, path: model.load_state_dict(block(precision=None).state_dict(), assign=True),
    "load_": load_a_file,
    "set_loras": lambda model, path: switch_loras(model),
}


@pytest.mark.parametrize("name", CHANGES)
def test_it_outlasts_a_change_to_the_weights(name, tmp_path):
    model = block(trains=False)
    CHANGES[name](model, tmp_path / "model.safetensors")
    rounded = step(model)
    float8.set_gradients(model, "fp8")
    assert_equal(step(model), rounded)
    assert has_fp8_gradients(model)


def test_taking_loras_off_does_not_bring_an_old_setting_back():
    for before, after in (None, "fp8"), ("fp8", None):
        model = block(precision=before, trains=False)
        switch_loras(model)
        float8.set_gradients(model, after)
        float8.set_loras(model, [])
        assert_equal(step(model), step(block(precision=after, trains=False)))


def test_a_copy_of_the_model_has_it_and_stored_weights_do_not(tmp_path):
    model, other = block(), block(precision=None)
    assert has_fp8_gradients(copy.deepcopy(model))
    assert not has_fp8_gradients(pickle.loads(pickle.dumps(model)))
    other.load_state_dict(model.state_dict(), assign=True)
    assert not has_fp8_gradients(other)

    def stored(model):
        torch.save(model.state_dict(), buffer := io.BytesIO())
        float8.save(model, path := tmp_path / "model.safetensors")
        return buffer.getvalue(), path.read_bytes()

    assert stored(model) == stored(block(precision=None))
    assert has_fp8_gradients(model)


def test_an_exported_program_does_not_have_it():
    model, x = block(trains=False), torch.randn(3, 64, requires_grad=True)
    assert str(torch.export.export(model, (x,)).graph) == str(
        torch.export.export(block(precision=None, trains=False), (x,)).graph
    )


@pytest.mark.parametrize("is_set_first", [False, True])
def test_a_peft_adapter(is_set_first):
    model = block(precision="fp8" if is_set_first else None, trains=False)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["up", "down"], init_lora_weights=False))
    if not is_set_first:
        float8.set_gradients(model, "fp8")
    assert has_fp8_gradients(model)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing(device, use_reentrant):
    model = block(device, recipe=Recipe(activations="dynamic"))
    with mock.patch.object(ops, "quantize_columns", wraps=ops.quantize_columns) as cast:
        checkpointed = step(model, lambda x: checkpoint(model, x, use_reentrant=use_reentrant))
    assert_equal(checkpointed, step(model))
    assert cast.call_count <= 3  # no layer's input is cast twice


def test_autocast(device):
    model = block(device)
    under_autocast = step(model, torch.autocast(device, torch.bfloat16)(model.forward))
    assert {each.dtype for each in under_autocast} == {torch.float32}
    in_bf16 = step(copy.deepcopy(model).bfloat16())
    assert_equal(under_autocast[1:], [each.float() for each in in_bf16[1:]])
    assert_near(in_bf16[0], under_autocast[0])


def test_experts_in_float16_train_under_autocast_to_bfloat16(device):
    w = in_fp8(weight(2, 32, 48, dtype=torch.float16, device=device))
    x, grad = (torch.randn(8, size).to(device, torch.float16) for size in (48, 32))
    out = F.grouped_mm(x, w.mT, offs=torch.tensor([3, 8], device=device).int())
    expected = torch.autograd.grad(out, w, grad, retain_graph=True)
    with torch.autocast(device, torch.bfloat16):
        assert_equal(torch.autograd.grad(out, w, grad), expected)


def test_siblings_keep_one_fp8_copy_of_their_input():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        block()(torch.randn(21, 64, requires_grad=True))
    assert not [each for each in saved if each.shape == (21, 64)]
    assert len({each.data_ptr() for each in saved if (each.shape, each.dtype) == ((64, 128), E4M3)}) == 1


def test_an_input_that_changed_between_siblings_is_cast_again():
    x, w, grad = 2 * torch.randn(5, 32, requires_grad=True), in_fp8(weight(16, 32)), torch.randn(5, 16)
    first = F.linear(x, w)
    with torch.no_grad():
        x.neg_()
    assert_equal(gradients_of(F.linear(x, w), w, grad)[0], -gradients_of(first, w, grad)[0])


def test_a_write_between_the_two_passes_is_noticed():
    model = block(trains=False)
    out = model(torch.randn(3, 64, requires_grad=True))
    write(model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_second_derivatives_raise():
    x, offsets = torch.randn(4, 16, requires_grad=True), torch.tensor([1, 4]).int()
    w = in_fp8(weight(2, 16, 16))
    for out in F.linear(x, w[0]), torch._grouped_mm(input=x, mat2=w.mT, offs=offsets):
        with pytest.raises(RuntimeError, match="create_graph=True cannot be used"):
            torch.autograd.grad(out.sum(), x, create_graph=True)


def test_forward_mode_and_torch_func_are_not_rounded():
    x, tangent, w = torch.randn(3, 16, requires_grad=True), torch.randn(3, 16), in_fp8(weight(16, 16))
    with forward_ad.dual_level():
        derivative = forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, tangent), w)).tangent
    assert relative_error(derivative, tangent.double() @ exact(w).T) < 1e-5
    assert relative_error(func.jacrev(lambda x: F.linear(x, w))(x[0]), exact(w)) < 1e-5


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(("trains", "backend"), [(False, "aot_eager"), (True, "inductor")])
def test_one_graph_serves_every_length_until_the_setting_changes(device, trains, backend):
    model, counter = block(device, trains=trains), CompileCounterWithBackend(backend)
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for tokens in 21, 128, 300:
        assert_equal(step(model, compiled, tokens), step(model, tokens=tokens))
        write(model)
    assert counter.frame_count == 1
    if not trains:
        float8.set_gradients(model, None)
        assert_equal(step(model, compiled), step(model))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_siblings_share_their_cast_and_a_checkpoint_recomputes_it():
    model, backend = block(), AotEagerAndRecordGraphs()
    compiled = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), backend=backend, fullgraph=True)
    assert_equal(step(model, compiled), step(model))
    casts = [graphs[0].code.count("_quantize_columns.default") for graphs in (backend.fw_graphs, backend.bw_graphs)]
    assert casts == [0, 2]
    float8.set_gradients(model, None)
    assert_equal(step(model, compiled), step(model))


@pytest.mark.usefixtures("fresh_compiler")
def test_hoppers_compiled_siblings_quantize_their_rows_once(monkeypatch):
    monkeypatch.setattr(fused, "describe", lambda device: Device(device, 90, 132))
    model, backend = block(dtype=torch.bfloat16, recipe=Recipe(activations="dynamic")), AotEagerAndRecordGraphs()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert max(map(relative_error, step(model, compiled, 600), step(model, tokens=600))) < 0.05
    assert backend.fw_graphs[0].code.count("_quantized_linear.default") == 3
    assert backend.fw_graphs[0].code.count("_quantize_rows.default") == 2


def test_a_new_number_of_tokens_compiles_nothing_in_the_background(monkeypatch):
    tiled, asked = replace(MATMUL.choose(matmul_of(operands_of(torch.ones(1, 8), weight(8, 8)))), tilings=[None]), []
    monkeypatch.setattr(MATMUL, "choose", lambda problem: tiled)
    monkeypatch.setattr(MATMUL, "prepare", lambda kernel, p: lambda operands: [torch.zeros(p.out_shape)])
    monkeypatch.setattr(MATMUL, "plan", lambda specs: MATMUL.prepare_best(MATMUL.describe(specs)))
    monkeypatch.setattr(precompile, "for_other_row_counts", lambda operation, p: asked.append((p.n, p.k)))
    F.linear(torch.ones(5, 24, requires_grad=True), in_fp8(weight(40, 24))).sum().backward()
    assert asked == [(40, 24)]  # the forward product


@pytest.mark.gpu
@pytest.mark.parametrize("granularity", ["row", "block"])
@pytest.mark.parametrize("tokens", [1003, 4096])
def test_a_large_layer_takes_the_packages_own_casts_and_fits_a_cuda_graph(granularity, tokens):
    w = in_fp8(weight(1536, 1024, granularity=granularity, dtype=torch.bfloat16, device="cuda"))
    x, grad = (torch.randn(tokens, size, device="cuda", dtype=torch.bfloat16) for size in (1024, 1536))
    factors = torch.ones(1536, device="cuda")
    assert TRANSPOSE.explain(Transpose(w.qdata, factors)).kernel == "cuda_transpose"
    assert QUANTIZE_COLUMNS.explain(QuantizeColumns(grad, E4M3, factors)).kernel == "cuda_quantize_columns"
    assert QUANTIZE_SCALED_ROWS.explain(QuantizeScaledRows(grad, E4M3, factors)).kernel == "cuda_quantize_scaled_rows"

    def both_gradients():
        return gradients_of(F.linear(x.requires_grad_(), w), (x, w), grad)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        both_gradients()
    with torch.cuda.graph(graph, stream=stream):
        replayed = both_gradients()
    grad.normal_(0, 1e-6)
    graph.replay()
    for actual, expected in zip(replayed, by_the_reference(grad, x, w), strict=True):
        assert_near(actual, expected)


def language_model_step(model, function):
    model.zero_grad()
    tokens = torch.randint(3, 100, (2, 9), generator=torch.Generator().manual_seed(0))
    (loss := function(tokens, labels=tokens, use_cache=False).loss).backward()
    return loss, [each.grad for each in model.parameters() if isinstance(each, float8.Float8Tensor)]


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("name", "way"),
    [("llama", "checkpointed"), ("gpt2", ""), ("gpt_oss", ""), ("mixtral", "eager"), ("mixtral", "compiled")],
)
def test_every_fp8_weight_of_a_language_model(name, way):
    model = build(name)
    float8.quantize_(model)
    if way == "eager":
        model.set_experts_implementation("eager")
    loss, expected = language_model_step(model.requires_grad_(True), model)
    float8.set_gradients(model, "fp8")
    if way == "checkpointed":
        model.train().gradient_checkpointing_enable()
    if way == "compiled":  # in float32, transformers then multiplies experts with an operator of its own
        model.model.layers[0].mlp.experts.compile(backend="aot_eager", fullgraph=True)
    same_loss, gradients = language_model_step(model, model)
    assert_equal(same_loss, loss)
    errors = list(map(relative_error, gradients, expected))
    assert len(errors) >= 4 and 0.02 < min(errors) <= max(errors) < 0.1


@pytest.mark.parametrize(("before", "after"), [(None, "fp8"), ("fp8", None)])
def test_weights_that_accelerate_replaces_keep_their_setting(before, after):
    model = accelerate.cpu_offload(block(precision=before, trains=False), torch.device("cpu"))
    float8.set_gradients(model, before)
    with pytest.raises(ValueError, match=r"gate\.weight is offloaded by accelerate"):
        float8.set_gradients(model, after)
    unmoved = block(precision=before, trains=False)
    assert_equal(step(unmoved, model), step(unmoved))


@pytest.mark.parametrize(("before", "after"), [(None, "fp8"), ("fp8", None)])
def test_weights_that_diffusers_streams_keep_their_setting(before, after):
    float8.set_gradients(model := fp8_flux(), before)
    with streams_on_the_cpu():
        OFFLOADS["streamed blocks"](model, "cpu", None)
        float8.set_gradients(model, before)
        with pytest.raises(ValueError, match="set_gradients before offloading"):
            float8.set_gradients(model, after)
        run_flux(model)
    weights = [each for each in model.parameters() if isinstance(each, float8.Float8Tensor)]
    assert {each._layout.fp8_gradients for each in weights} == {before is not None}


def test_the_operators_fakes():
    (qdata, scale, block), stack = linear_operands(weight(24, 16))[0], linear_operands(weight(2, 24, 16))[0]
    x, grad, offsets = torch.randn(5, 16), torch.randn(5, 24), torch.tensor([2, 5]).int()
    stacked_x, stacked_grad = torch.randn(2, 5, 16), torch.randn(2, 5, 24)
    for op, *arguments in [
        (ops.quantize_columns, stacked_x, E4M3),
        (ops.linear_gradients, grad, qdata, scale, *ops.quantize_columns(x, E4M3), *block),
        (ops.linear_gradients, stacked_grad, stack.qdata, stack.scale, *ops.quantize_columns(stacked_x, E4M3), *block),
        (ops.grouped_input_gradient, grad, offsets, stack.qdata, stack.scale, *block),
        (ops.grouped_weight_gradient, grad, x, offsets, E4M3),
    ]:
        torch.library.opcheck(op, tuple(arguments), test_utils="test_faketensor")


def test_bad_arguments():
    dense = Block()
    float8.set_gradients(dense, None)
    with pytest.raises(ValueError, match=r"no fp8 weight .* float8.quantize_"):
        float8.set_gradients(dense, "fp8")
    with pytest.raises(ValueError, match="precision must be 'fp8' or None, not 'bf16'"):
        float8.set_gradients(block(), "bf16")
    with pytest.raises(TypeError, match=r"takes an nn.Module, not a Float8Tensor"):
        float8.set_gradients(weight(16, 16), "fp8")
