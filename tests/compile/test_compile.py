import io
import shutil

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from support import (
    E4M3,
    GRANULARITIES,
    ROOT,
    assert_equal,
    assert_same_storage,
    codes,
    relative_error,
    run_python,
    weight,
)
from torch import nn
from torch._dynamo.testing import AotEagerAndRecordGraphs, CompileCounterWithBackend

import float8
from float8 import Recipe, reference
from float8.compile import linear as fused
from float8.kernels.runtime.device import Device

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def network(device, recipe=None, dtype=torch.bfloat16):
    model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 48, bias=False)).to(device, dtype)
    recipe = recipe or Recipe()
    scales = {"0.weight": 0.01, "2.weight": 0.01} if recipe.activations == "static" else None
    float8.quantize_(model, recipe, input_scales=scales)
    return model


def activations(rows, device):
    return torch.randn(rows, 128).to(device, torch.bfloat16)


@pytest.mark.parametrize("recipe", [Recipe(), Recipe("block", "dynamic"), Recipe("tensor", "static")], ids=str)
def test_one_graph_serves_every_batch_size_forward_and_backward(device, recipe):
    model, counter = network(device, recipe), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for rows in (3, 16, 17, 50):
        x = activations(rows, device).requires_grad_()
        results = [function(x) for function in (compiled, model)]
        assert_equal(*results)
        (x_grad, bias_grad), expected = (torch.autograd.grad(y.sum(), (x, model[0].bias)) for y in results)
        assert_equal(x_grad, expected[0])
        torch.testing.assert_close(bias_grad, expected[1])
    assert counter.frame_count == 1


@pytest.mark.parametrize("recipe", [Recipe(activations="dynamic"), Recipe("tensor", "dynamic")], ids=str)
def test_hopper_fuses_the_quantization_of_many_rows_and_gives_the_same_bytes(device, recipe, monkeypatch):
    monkeypatch.setattr(fused, "describe", lambda device: Device(device, 90, 132))
    model, counter = network(device, recipe), CompileCounterWithBackend("inductor")
    compiled = torch.compile(lambda x: model(x * 3), backend=counter, fullgraph=True, dynamic=True)
    for rows, expected_op in [(5, "linear"), (600, "_quantized_linear"), (2001, "_quantized_linear")]:
        x = activations(rows, device) * torch.logspace(-30, 30, rows, device=device).bfloat16()[:, None]
        x[1], x[2, 0], x[3, 5] = 0, torch.nan, -torch.inf
        with torch.no_grad():
            expected, actual = model(x * 3), compiled(x)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                compiled(x)
        assert {event.name for event in profile.events() if "float8::" in event.name} == {f"float8::{expected_op}"}
        if device == "cuda" and torch.cuda.get_device_capability() == (9, 0):
            assert_equal(actual, expected)
        else:  # the product that stands in for the GEMM rounds differently
            assert_equal(actual.isnan(), expected.isnan())
            assert relative_error(actual[4:], expected[4:]) < 0.05
    assert counter.frame_count == 2


@pytest.mark.parametrize("exponent", [-133, -124, -118, -117, -9, 0, 126, 127])
def test_fused_quantization_gives_the_reference_bytes_for_every_value_under_every_amax(device, exponent):
    amax = (torch.arange(128, 256, device=device)[:, None].double() * 2.0 ** (exponent - 7)).bfloat16()
    below = (amax.view(torch.int16) - torch.arange(22 * 128, device=device).short()).clamp(min=0).view(torch.bfloat16)
    x = torch.cat((below, -below), dim=1)
    (actual, scale), expected = torch.compile(fused.quantize_rows)(x), reference.quantize(x, (1, 0), E4M3)
    assert_equal((codes(actual), scale), (codes(expected[0]), expected[1]))


def test_a_capped_recipe_is_not_fused(monkeypatch):
    monkeypatch.setattr(fused, "describe", lambda device: Device(device, 90, 132))
    model, x = network("cpu", Recipe(activations="dynamic", activation_cap=0.5)), activations(600, "cpu")
    with torch.no_grad():
        assert_equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))


def test_the_traced_graph_is_one_op_per_layer():
    recorder = AotEagerAndRecordGraphs()
    with torch.no_grad():
        torch.compile(network("cpu"), backend=recorder, fullgraph=True)(activations(3, "cpu"))
    calls = [node for node in recorder.fw_graphs[0].graph.nodes if node.op == "call_function"]
    assert_expected_inline(
        "\n".join(f"{node.target} {node.args[5:]}" for node in calls),
        """\
float8.linear.default (1, 0, 'auto', False, None)
aten.relu.default ()
float8.linear.default (1, 0, 'auto', False, None)""",
    )


def test_the_compiled_backward_saves_no_dense_weight(device):
    saved = []
    compiled = torch.compile(network(device), backend="aot_eager", fullgraph=True)
    x = activations(3, device).requires_grad_()
    compiled(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        compiled(x)
    assert [tensor.dtype for tensor in saved if tensor.numel() >= 48 * 256] == [E4M3, E4M3]


USES = {
    "conv1d": lambda x, w, e: torch.addmm(x[0, :48], x, w.T),
    "matmul": lambda x, w, e: x.view(2, 3, -1).transpose(0, 1) @ w.T,
    "cut": lambda x, w, e: F.linear(x[:, 5:], w[7:40, 5:]),
    "expert": lambda x, w, e: F.linear(x, e[1]),
    "gathered experts": lambda x, w, e: torch.bmm(e[x[:, 0].gt(0).long()], x[:, :, None]),
    "embedding": lambda x, w, e: F.embedding(x.gt(0).long(), w),
    "dense view": lambda x, w, e: x + w[3],
    "attributes": lambda x, w, e: (w.dequantize(), w.scale.clone(), w.qdata.float()),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_other_uses_compile_whole(device, name, mode):
    options = {"granularity": (16, 64), "dtype": torch.bfloat16, "device": device}
    inputs = activations(6, device), weight(48, 128, **options), weight(2, 48, 128, **options)
    with mode():
        assert_equal(torch.compile(USES[name], backend="aot_eager", fullgraph=True)(*inputs), USES[name](*inputs))


def test_autocast_compiles(device):
    model, x = network(device, dtype=torch.float32), torch.randn(3, 128, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))


def test_a_compiled_write_lands(device):
    w, values = weight(48, 128, device=device), torch.randn(48, 128, device=device)
    torch.compile(lambda w: w.copy_(values), backend="aot_eager", fullgraph=True)(w)
    assert_same_storage(w, float8.quantize(values))


def test_a_compiled_scaling_lands(device):
    w = weight(48, 128, device=device)
    expected = w.clone().mul_(3)
    torch.compile(lambda w: w.mul_(3), backend="aot_eager", fullgraph=True)(w)
    assert_same_storage(w, expected)


def test_the_cache_tells_cuts_of_one_shape_apart():
    w = weight(64, 64, granularity=(32, 32))
    for cut in (w[3:35], w[5:37], w[:32].clone()):
        torch.compiler.reset()
        assert_equal(torch.compile(lambda w: w.sum(1, dtype=torch.float64) * 0 + w[:, 0])(cut), cut[:, 0].double())


def test_compiled_code_follows_new_weights(device):
    model, x = network(device), activations(3, device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        before = compiled(x)
        model[2].weight.data = weight(48, 256, granularity="block", dtype=torch.bfloat16, device=device)
        assert_equal(compiled(x), model(x))
        assert not torch.equal(compiled(x), before)


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_compiled_quantization_gives_the_same_bytes(device, granularity):
    def quantize(values):
        w = float8.quantize(values, Recipe(granularity))
        return w, w.qdata, w.scale

    values = torch.randn(130, 140).to(device, torch.bfloat16)
    (w, qdata, scale), expected = torch.compile(quantize, fullgraph=True)(values), quantize(values)[0]
    assert_same_storage(w, expected)
    assert torch.equal(codes(qdata), codes(expected)) and torch.equal(scale, expected.scale)


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict, monkeypatch):
    monkeypatch.setattr(fused, "describe", lambda device: Device(device, 90, 132))  # its guard must stay out
    model = network(device)
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (activations(600, device),), dynamic_shapes=shapes, strict=strict)
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    buffer.seek(0)
    x = activations(20, device)
    for each in (program, program.run_decompositions(), torch.export.load(buffer)):
        assert_equal(each.module()(x), model(x))
        assert "_quantized_linear" not in str(each.graph)


def test_aot_inductor(device, tmp_path):
    if device == "cuda" and not shutil.which("nvcc"):
        pytest.skip("AOTInductor needs the CUDA toolkit")
    model, x = network(device), activations(3, device)
    program = torch.export.export(model, (x,))
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    assert_equal(torch._inductor.aoti_load_package(package)(x), model(x))


def test_without_the_private_names_that_buy_speed_only_speed_is_lost():
    program = """
        import torch, torch.nn.functional as F
        from torch.autograd import forward_ad
        hidden = [(torch._C, name) for name in ("_len_torch_dispatch_stack", "_is_any_autocast_enabled", "_dynamo")]
        hidden = [(owner, name, getattr(owner, name)) for owner, name in (*hidden, (forward_ad, "_current_level"))]
        from torch._subclasses import fake_tensor
        for owner, name, _ in hidden:
            delattr(owner, name)
        import float8
        for owner, name, value in hidden:  # torch itself still needs them
            setattr(owner, name, value)
        float8._compat._torch._COMPILER_NAMES.update(dict.fromkeys(float8._compat._torch._COMPILER_NAMES, "torch._gone:name"))
        from float8.compile.linear import quantize_rows

        w, x = float8.quantize(torch.eye(16) * 448), torch.ones(2, 16)
        with torch.no_grad():
            calls = [F.linear] * 3 + [torch.compile(lambda x, w: F.linear(x, w), backend="aot_eager", fullgraph=True)]
            print({call(x, w).sum().item() for call in calls}, quantize_rows(x.bfloat16())[0].float().mean().item())
        print(float8._compat._torch.may_observe_operators(), float8._compat._torch.tensor_check(x))
    """
    assert run_python(program) == "{14336.0} 448.0\nTrue None"


@pytest.mark.parametrize("rows", [2, 64])
def test_reduce_overhead(device, rows):
    model = network(device)
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    torch._dynamo.utils.counters.clear()
    with torch.no_grad():
        for _ in range(4):
            x = activations(rows, device)
            assert_equal(compiled(x), model(x))
    if device == "cuda":
        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_opcheck(device, monkeypatch):
    def allclose(a, b, allclose=torch.allclose, **options):
        return torch.equal(codes(a), codes(b)) if a.dtype == E4M3 else allclose(a, b, **options)

    # opcheck looks for mutated arguments with torch.allclose, which has no fp8 kernel.
    monkeypatch.setattr(torch, "allclose", allclose)

    def random(*shape):
        return torch.randn(shape, device=device)

    w, stacked = weight(48, 32, granularity=(16, 16), device=device), weight(2, 48, 32, device=device)
    seed, ops = torch.tensor(5, device=device), torch.ops.float8
    x, bias = random(2, 3, 32).requires_grad_(), random(48).requires_grad_()
    for op, arguments in [
        (ops.linear, (x, w.qdata, w.scale, bias, None, 16, 16, "dynamic", False, None)),
        (ops.linear, (x, stacked.qdata, stacked.scale, None, None, 1, 0, "auto", False, None)),
        (ops.quantize, (random(32, 48).T, E4M3, 1, 16, None, 2.0, None, None)),
        (ops.quantize, (random(48, 32), E4M3, 16, 16, None, None, w.scale, seed)),
        (ops.dequantize, (w.qdata.T, w.scale.T, 16, 16, torch.bfloat16)),
        (ops.stochastic_round, (random(5, 7).T, E4M3, seed)),
        (ops.merge_lora, (w.qdata, w.scale, 16, 16, [random(48, 2)], [random(2, 32)], [0.5], seed)),
    ]:
        torch.library.opcheck(op.default, arguments)


def test_an_upgrade_is_not_served_the_old_graph(tmp_path):
    shutil.copytree(ROOT / "float8", tmp_path / "float8", ignore=shutil.ignore_patterns("__pycache__"))
    program = """
        import torch, float8
        w = float8.quantize(torch.full((16, 16), 448.0))
        result = torch.compile(lambda x, w: torch.mm(x, w), fullgraph=True)(torch.ones(2, 16), w)
        print(result[0, 0].item(), torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
    """

    def run():
        return run_python(program, cwd=tmp_path, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))

    assert (run(), run()) == ("7168.0 0", "7168.0 1")
    with (tmp_path / "float8/tensor/matmul.py").open("a") as handlers:
        handlers.write("\nOPERATORS[aten.mm.default] = lambda left, right: -_mm(left, right)\n")
    assert run() == "-7168.0 0"
