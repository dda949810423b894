"""Compiled graphs take a weight's data and scales as plain tensors, and still follow every change to the weight."""

import copy
import gc
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from support import E5M2, assert_equal, run_python, weight
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import float8
from float8 import Float8Tensor, Recipe

pytestmark = pytest.mark.usefixtures("fresh_compiler")
WIDTH = 128


def network(device="cpu", layers=2, recipe=Recipe()):  # noqa: B008
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers))).to(device, torch.bfloat16)
    scales = {f"{i}.weight": 0.01 for i in range(layers)} if recipe.activations == "static" else None
    float8.quantize_(model, recipe, input_scales=scales)
    return model.requires_grad_(False)


def other(device, **options):
    return weight(WIDTH, WIDTH, dtype=torch.bfloat16, device=device, **options)


def activations(device="cpu"):
    return torch.randn(3, WIDTH).to(device, torch.bfloat16)


def input_types(function, *arguments, **options):
    seen = []
    torch.compile(function, backend=lambda graph, inputs: seen.extend(inputs) or graph, **options)(*arguments)
    return {type(each) for each in seen}


def frozen(w):
    return nn.Parameter(w, requires_grad=False)


def lora(device):
    return {"1.lora_A.weight": torch.randn(2, WIDTH).to(device), "1.lora_B.weight": torch.randn(WIDTH, 2).to(device)}


@pytest.mark.parametrize("recipe", [Recipe(), Recipe("tensor", "static")], ids=str)
@pytest.mark.parametrize("dynamic", [False, True])
def test_no_weight_is_an_input_of_the_graph(recipe, dynamic):
    assert Float8Tensor not in input_types(network(recipe=recipe), activations(), dynamic=dynamic)


def test_nor_is_a_weight_that_no_module_holds():
    assert input_types(lambda x, w: F.linear(x, w), activations(), other("cpu")) == {torch.Tensor}


def test_the_python_that_a_call_runs_does_not_grow_with_the_model():
    def python_calls(layers):
        torch.compiler.reset()
        x, calls = activations(), []
        compiled = torch.compile(network(layers=layers), backend=lambda graph, inputs: lambda *_: [x])
        compiled(x), compiled(x)
        sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None)
        try:
            compiled(x)
        finally:
            sys.setprofile(None)
        return calls

    assert python_calls(2) == python_calls(20)


# Whether the graph still fits afterwards, and the change.
CHANGES = {
    "assignment": (True, lambda m, d: setattr(m[1], "weight", frozen(other(d)))),
    "_parameters": (True, lambda m, d: m[1]._parameters.update(weight=frozen(other(d)))),
    "data": (True, lambda m, d: setattr(m[1].weight, "data", other(d))),
    "dense data": (True, lambda m, d: setattr(m[1].weight, "data", other(d).dequantize())),
    "in place": (True, lambda m, d: m[1].weight.mul_(3)),
    "load_state_dict": (True, lambda m, d: m.load_state_dict(network(d).state_dict())),
    "load_state_dict, assigning": (True, lambda m, d: m.load_state_dict(network(d).state_dict(), assign=True)),
    "a LoRA": (True, lambda m, d: float8.apply_lora_(m, [(lora(d), 0.1)])),
    "other activations": (False, lambda m, d: setattr(m[1].weight, "data", other(d, activations="dynamic"))),
    "static activations": (False, lambda m, d: setattr(m[1].weight, "data", other(d, activations="static"))),
    "other blocks": (False, lambda m, d: setattr(m[1].weight, "data", other(d, granularity=(16, 64)))),
    "another format": (False, lambda m, d: setattr(m[1].weight, "data", other(d, fp8=E5M2))),
    "transposed": (False, lambda m, d: setattr(m[1].weight, "data", m[1].weight.detach().t())),
    "a dense weight": (False, lambda m, d: setattr(m[1], "weight", frozen(other(d).dequantize()))),
}


@pytest.mark.parametrize("name", CHANGES)
def test_calls_follow_a_change_and_recompile_only_if_they_must(device, name):
    (still_fits, change), model, x = CHANGES[name], network(device), activations(device)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    before = [call(x) for call in (model, compiled) * 3]  # Dynamo skips more guards once they have passed
    change(model, device)
    expected = copy.deepcopy(model)(x)
    assert not torch.equal(expected, before[0])
    assert_equal([compiled(x), model(x)], [expected, expected])
    assert counter.frame_count == (1 if still_fits else 2)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("is_custom_backend", [False, True])
def test_a_model_that_has_run_compiled_can_still_be_moved(device, dynamic, is_custom_backend):
    model, x = network(device), activations(device)
    model.append(nn.RMSNorm(WIDTH, eps=1e-6, elementwise_affine=False))  # a dynamic float makes Dynamo start again
    backend = CompileCounterWithBackend("aot_eager") if is_custom_backend else "aot_eager"
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    expected = compiled(x)
    model.to("cpu", torch.float32).to(device, torch.bfloat16)
    assert_equal(compiled(x), expected)


def test_eager_code_inside_a_compiled_call_stays_eager():
    """Where Dynamo skips the frames of torch's own modules, it would take the package's for the user's."""
    frame_counts, x = [], activations()
    for model in (nn.Sequential(nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16)), network()):
        expected, counter = model(x), CompileCounterWithBackend("aot_eager")
        model.compile(backend=counter)
        assert_equal(model(x), expected)
        frame_counts.append(counter.frame_count)
    dense, fp8 = frame_counts  # torch 2.16 compiles such a model, and older releases skip it
    assert fp8 == dense


def test_one_graph_serves_alike_blocks_and_notices_one_that_is_swapped_in_place():
    blocks, x, counter = [network() for _ in range(3)], activations(), CompileCounterWithBackend("aot_eager")
    run = torch.compile(lambda block, x: block(x), backend=counter, fullgraph=True)
    for block in blocks * 3:
        assert_equal(run(block, x), block(x))
    assert counter.frame_count == 1
    torch.utils.swap_tensors(blocks[1][0].weight, frozen(other("cpu", activations="dynamic")))
    float8.dequantize_(blocks[2])
    for block in blocks:
        assert_equal(run(block, x), block(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_reads_its_own_weights(device, duplicate):
    model, x = network(device), activations(device)
    run = torch.compile(lambda model, x: model(x), backend="aot_eager", fullgraph=True)
    before, twin = [run(model, x), model(x)], duplicate(model)
    twin[0].weight.mul_(2)
    assert_equal([run(model, x), model(x)], before)
    assert_equal(run(twin, x), twin(x))
    assert not torch.equal(twin(x), before[0])


def test_tied_weights_and_weights_that_share_their_data():
    model, x = network(layers=3), activations()
    model[1].weight, model[2].weight = model[0].weight, frozen(model[0].weight.detach())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_equal(compiled(x), model(x))
    model[2].weight.data = other("cpu")
    assert_equal(compiled(x), model(x))
    model[1].weight = frozen(other("cpu"))
    assert_equal(compiled(x), model(x))


def test_a_weight_that_is_returned_is_the_callers_own():
    w, x = other("cpu"), activations()
    assert Float8Tensor in input_types(lambda x, w: (F.linear(x, w), w.t()), x, w)
    assert torch.compile(lambda x, w: (F.linear(x, w), w), backend="aot_eager")(x, w)[1] is w


def test_a_weight_that_wants_a_gradient_gets_it():
    model, x = network(), activations()
    w = model[0].weight.requires_grad_()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_equal(*(torch.autograd.grad(call(x).sum(), w) for call in (compiled, model)))


def test_weights_of_changing_shapes():
    compiled, x = torch.compile(lambda x, w: F.linear(x, w), backend="aot_eager", fullgraph=True), activations()
    for n, granularity in (48, "row"), (48, (16, 64)), (48, (8, 32)), (80, "row"), (96, "row"):
        w = weight(n, WIDTH, granularity=granularity, dtype=torch.bfloat16)
        assert_equal(compiled(x, w), F.linear(x, w))


def test_a_checkpointed_layer():
    model, x = network(), activations().requires_grad_()

    def checkpointed(x):
        return torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)

    compiled = torch.compile(checkpointed, backend="aot_eager", fullgraph=True)
    assert_equal(*(torch.autograd.grad(call(x).sum(), x) for call in (compiled, model)))


def test_data_and_scales_are_static_inputs():
    """CUDA graphs copy all others on each call."""
    found = []

    def note_static_inputs(graph, inputs):
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        found.extend(each.shape for index, each in enumerate(inputs) if index not in static)
        return graph

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=note_static_inputs)
    torch.compile(network(), backend=backend, fullgraph=True)(activations())
    assert found == [activations().shape]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["data", "in place", "a LoRA", "assignment"])
def test_cuda_graphs_follow_a_change(name):
    model, x = network("cuda"), activations("cuda")
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for _ in range(2):
        for _ in range(4):
            assert_equal(compiled(x), model(x))
        CHANGES[name][1](model, "cuda")


def test_the_disk_cache_serves_a_graph_but_not_for_another_recipe(tmp_path):
    program = """
        import torch, float8
        for activations in "none", "dynamic", "none":
            torch.compiler.reset()
            w, x = float8.quantize(torch.eye(16), float8.Recipe(activations=activations)), torch.arange(16.0)
            print(torch.equal(torch.compile(lambda x, w: x @ w.T)(x, w), x @ w.T), end=" ")
        print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
    """
    assert run_python(program, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) == "True True True 1"


def test_the_memory_footprint_is_the_fp8_size():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(hidden_size=256, intermediate_size=512, num_hidden_layers=2, vocab_size=64)
    model = transformers.LlamaForCausalLM(config)
    report = float8.quantize_(model)
    assert model.get_memory_footprint(return_buffers=False) == pytest.approx(report.bytes_after, rel=0.02)


def test_a_compiled_model_that_has_run_notices_quantizing_and_its_undoing():
    model, x = nn.Sequential(nn.Sequential(nn.Linear(64, 64))), torch.randn(4, 64)
    compiled = torch.compile(lambda module, x: module(x), fullgraph=True)
    with torch.no_grad():
        for change in nn.Module.eval, float8.quantize_, float8.dequantize_:
            gc.collect()  # The compiler's own references would keep the parameters from changing in place.
            change(model)
            for _ in range(2):
                assert_equal(compiled(model, x), model(x))
