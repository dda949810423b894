"""On hardware where the contract has not run, a kernel proves itself before it is trusted."""

import itertools
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from planning import matmul_of, named, operands_of
from products import assert_is_product
from support import E4M3, E5M2, FNUZ, assert_equal, relative_error, run_python, weight
from sweeps import sample
from torch.utils._pytree import tree_map_only

import float8
from float8 import Recipe, reference
from float8.contract import registry
from float8.contract.controls import Patch
from float8.contract.memory import Memory
from float8.kernels import casts, proof
from float8.kernels.gemm import MATMUL, fallback
from float8.kernels.kernel import torch_kernel
from float8.kernels.registry import OPERATIONS, cached_plan
from float8.kernels.runtime import dry_run
from float8.kernels.runtime.device import Device, describe
from float8.kernels.specs import TensorSpec, specs_of


@pytest.fixture(autouse=True)
def new_hardware(monkeypatch):
    monkeypatch.setattr(proof, "contract_has_run_on", lambda device: False)
    monkeypatch.setattr(proof, "verdicts", {})
    monkeypatch.setattr(proof, "warned_of", set())
    cached_plan.cache_clear()
    yield
    cached_plan.cache_clear()


def patched(device, old, new):
    file, kernel = (
        ("decode.cu", named("cuda_decode")) if device == "cuda" else ("decode.cpp", named("cpu_portable_decode"))
    )

    def with_the_patch(function):
        files = Patch(file, old[device], new).files()
        return lambda p, *tiling: function(replace(p, device=p.device._replace(edited_files=files)), *tiling)

    return replace(kernel, plan=with_the_patch(kernel.plan), trial=with_the_patch(kernel.trial))


def uncompilable(device):
    return patched(device, {"cpu": " + parts[0][3]", "cuda": "product.add(stage);"}, " nonsense nonsense")


def raising(device):
    def multiply(operands):
        raise RuntimeError("no kernel image")

    return replace(fallback.REFERENCE, plan=lambda p: multiply)


def wrong(device):
    old = {"cpu": " + parts[0][3]", "cuda": "product.add(stage);"}
    return patched(device, old, "if (left > STEP) {old}" if device == "cuda" else "")


@pytest.mark.parametrize(
    ("plant", "cause"),
    [(uncompilable, "(fails on|cannot compile) decode"), (raising, "no kernel image"), (wrong, "results are wrong")],
)
def test_the_next_kernel_answers_with_one_warning_that_explain_repeats(monkeypatch, device, plant, cause):
    planted = replace(plant(device), name="planted", estimate=lambda p: 0)
    monkeypatch.setattr(MATMUL, "kernels", [planted, *MATMUL.kernels])
    with pytest.warns(UserWarning, match=f"in place of planted: .*{cause}") as caught:
        for rows, dtype in itertools.product((1, 3, 3), (torch.bfloat16, torch.float16)):
            w, x = weight(48, 1024, dtype=dtype, device=device), torch.randn(rows, 1024, dtype=dtype, device=device)
            assert_is_product(F.linear(x, w), x, w)
    assert len(caught) == 1
    explanation = float8.explain(x, w)
    assert explanation.kernel.endswith("decode")
    assert explanation.refusals["planted"][:30] in str(caught[0].message)


def test_each_kind_of_call_is_proved_once_and_draws_no_random_numbers(monkeypatch):
    """This kernel has torch's own bug: in float16 without a bias, it writes bfloat16."""
    planned = []

    def plan(p):
        planned.append(p)
        multiply, is_hit = fallback.REFERENCE.plan(p), p.dtype == torch.float16 and not p.weight.has_bias
        return lambda operands: [out.bfloat16().view(p.dtype) if is_hit else out for out in multiply(operands)]

    monkeypatch.setattr(MATMUL, "kernels", [replace(fallback.REFERENCE, name="planted", plan=plan)])
    MATMUL.kernels.append(fallback.REFERENCE)
    weights, x = [weight(n, 64, dtype=torch.float16) for n in (512, 1024)], torch.randn(400, 64).half()
    state = torch.get_rng_state()
    assert {float8.explain(x[:m], w, x.new_zeros(len(w))).kernel for w in weights for m in (300, 400)} == {"planted"}
    assert len(planned) == 1 and torch.equal(state, torch.get_rng_state())
    with pytest.warns(UserWarning, match="results are wrong"):
        assert_is_product(F.linear(x, weights[0]), x, weights[0])


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("granularity", ["block", (1, 32)], ids=str)
def test_activations_with_a_neighbouring_groups_scale_are_found_out(rows, granularity):
    def failure(shift):
        def multiply(operands):
            codes, scale, block = operands.x
            x = reference.dequantize(codes, scale.roll(shift, 1), block, torch.float32)
            return [reference.linear(x, *operands.weights[0], None)]

        kernel = replace(named("cuda_mma_gemm"), name=f"shifted by {shift}", plan=lambda p: multiply, tilings=())
        return proof.failure(MATMUL, kernel, matmul_of(operands_of(torch.randn(rows, 512), w)))

    w = weight(256, 512, granularity=granularity, activations="dynamic")
    assert failure(0) is None and "results are wrong" in failure(1)


@pytest.mark.parametrize("granularity", [(1, 32), (32, 32), (256, 32)], ids=str)
def test_groups_of_32_are_proved_with_unequal_powers_of_two_and_with_other_scales(granularity):
    p = matmul_of(operands_of(torch.randn(1, 2048), weight(512, 2048, granularity=granularity)))
    scale = MATMUL.example(named("cuda_mma_gemm_mxfp8"), p.sample())[0].weights[0].scale
    is_power = torch.frexp(scale).mantissa == 0.5
    assert 0.4 < is_power.float().mean() < 0.6 and len(scale[is_power].unique()) > 1


def test_a_conversion_is_proved_on_a_sample_of_fixed_size(monkeypatch):
    monkeypatch.setattr(proof, "random_call", random_call := mock.Mock(wraps=proof.random_call))
    for rows in (200, 2000):
        float8.quantize(torch.randn(rows, 256)).dequantize()
    assert {call.args[0].shape for call in random_call.call_args_list if type(call.args[0]) is TensorSpec} == {
        (131, 256),
        (131, 1),
    }


def test_running_out_of_memory_condemns_no_kernel(monkeypatch):
    def plan(p):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(MATMUL, "kernels", [replace(fallback.REFERENCE, name="planted", plan=plan)])
    with pytest.raises(torch.OutOfMemoryError):
        F.linear(torch.ones(8), weight(8, 8))
    assert "planted" not in {name for name, *_ in proof.verdicts}


@pytest.mark.parametrize("fault", [lambda dense: dense * 1.01, lambda dense: 1 / 0])
def test_a_conversion_is_found_out_though_its_first_input_is_zeros(monkeypatch, fault):
    planted = torch_kernel("planted", lambda *job: fault(reference.dequantize(*job)))
    monkeypatch.setattr(casts.DEQUANTIZE, "kernels", [planted, *casts.DEQUANTIZE.kernels])
    w = weight(8, 32)
    with pytest.warns(UserWarning, match="in place of planted: failed its proof") as caught:
        assert not float8.quantize(torch.zeros(8, 32)).dequantize().any()
        assert_equal([w.dequantize(), w.dequantize()], [w.qdata.float() * w.scale] * 2)
    assert len(caught) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("where", "disabled"),
    [
        ("cpu", ""),
        *(
            pytest.param("cuda", globs, marks=pytest.mark.gpu)
            for globs in ("sm90_*,scaled_mm*", "sm90_*,cuda_*mma*", "sm90_*,scaled_mm*,cuda_*")
        ),
    ],
)
def test_right_kernels_pass(monkeypatch, where, disabled, dtype):
    monkeypatch.setenv("FLOAT8_DISABLED_KERNELS", disabled)
    recipes = [Recipe(), Recipe("block"), Recipe("tensor", "static"), Recipe("row", "none", FNUZ)]
    recipes += [Recipe("block", "dynamic", E5M2), Recipe("row", "dynamic", E4M3, True, 2.0)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for recipe, (n, k) in itertools.product(recipes, [(1, 1), (512, 1024)]):
            dense, scale = (
                torch.randn(3, n, k, device=where).to(dtype),
                0.02 if recipe.activations == "static" else None,
            )
            experts, w = (float8.quantize(each, recipe, input_scale=scale) for each in (dense, dense[0]))
            for rows in 1, 40, 600:
                x = torch.randn(rows, k, device=where).to(dtype).clamp(-2, 2)
                assert_is_product(F.linear(x, w, w[:, 0].dequantize()), x, w, w[:, 0].dequantize())
                gradient = torch.randn(rows, n, device=where).to(dtype)
                assert relative_error(gradient @ w, gradient.float() @ w.dequantize(torch.float32)) < 0.02
            ids, choices = torch.tensor([[0, 2]] * rows, device=where), torch.full((rows, 2), 0.5, device=where)
            down = float8.quantize(dense.mT / k, recipe, input_scale=scale and 1.0)
            expected = sum(F.silu(x.float() @ dense[i].T.float()) @ dense[i].float() / k for i in (0, 2)) / 2
            for tokens in 1, rows:
                inputs = x[:tokens], ids[:tokens], choices[:tokens], experts, down, None, None, False, "silu", False
                actual = torch.ops.float8._experts(*inputs)
                assert recipe.activation_cap or relative_error(actual, expected[:tokens]) < 0.2
            float8.merge_lora(w, [(dense[0, :, :1], dense[1, :1], 0.01)])
    assert proof.verdicts and not any(proof.verdicts.values())


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.name)
def test_the_proof_of_any_operation_passes_right_results_and_fails_wrong_ones(operation, device):
    def negated(*plan):
        run = right.plan(*plan)
        return lambda call: tree_map_only(torch.Tensor, lambda out: (1 - out.float()).to(out.dtype), run(call))

    subjects = [subject for subject in registry.subjects() if subject.operation is operation]
    where = torch.zeros((), device=device).device
    for case in sample(next(each for each in subjects if each.kernel.is_reference).cases, 3 if device == "cpu" else 12):
        problem = operation.describe(specs_of(case.call(Memory(where)), describe(where)))
        for kernel in operation.ranked(problem):
            right = replace(kernel, name=f"right {kernel.name}", proves_itself="always")
            is_unrounded = kernel.name == "torch_attention"  # It is never proved, and the reference is not its result.
            if not (is_unrounded or kernel.trial(problem)):
                assert proof.failure(operation, right, problem) is None, (kernel.name, str(case))
                assert "results are wrong" in proof.failure(
                    operation, replace(right, name=f"wrong {kernel.name}", plan=negated), problem
                )


@pytest.mark.gpu
def test_a_capture_cannot_prove_a_kernel_and_so_takes_the_reference():
    w, graph = weight(48, 64, dtype=torch.bfloat16).cuda(), torch.cuda.CUDAGraph()
    x = torch.randn(3, 64, device="cuda").bfloat16()
    x.float() @ x.float().T  # cuBLAS cannot start during a capture
    with pytest.warns(UserWarning, match="call once before capturing"), torch.cuda.graph(graph):
        result = F.linear(x, w)
    graph.replay()
    assert_is_product(result, x, w)
    assert float8.explain(x, w).kernel == "cuda_decode"
    with mock.patch.object(reference, "linear", side_effect=AssertionError):  # it only stood in for the capture
        assert_is_product(F.linear(x, w), x, w)


@pytest.mark.gpu
def test_float16_without_a_bias_through_torchs_cutlass_kernel(tmp_path):
    """Other GPUs always take that kernel. A Hopper does if cuBLASLt claims to be old."""
    program = f"""
        import ctypes, subprocess
        source = b"unsigned long cublasLtGetVersion(void) {{ return 120800; }}"
        subprocess.run(["cc", "-shared", "-fPIC", "-nostdlib", "-xc", "-", "-o", "{tmp_path}/old.so"], input=source, check=True)
        ctypes.CDLL("{tmp_path}/old.so", ctypes.RTLD_GLOBAL)
        import torch, float8
        x, dense = torch.randn(2, 1024, 1024, device="cuda").half()
        w, expected = float8.quantize(dense), x.float() @ dense.float().T
        error = (torch.nn.functional.linear(x, w) - expected).norm() / expected.norm()
        print(float8.explain(x, w).kernel, f"{{error:.2f}}")
    """
    assert run_python(program, FLOAT8_DISABLED_KERNELS="sm90_*,cuda_mma*") == "scaled_mm_row 0.04"


def test_a_dry_run_proves_nothing():
    card = Device(torch.device("cuda", 0), 86, 82)
    problem = matmul_of(operands_of(torch.ones(1, 64).bfloat16(), weight(48, 64, dtype=torch.bfloat16)), card)
    proof.verdicts.clear()
    (launch,) = dry_run.needed_by(lambda: MATMUL.prepare(MATMUL.choose(problem), problem))
    assert launch.variant.name == "decode" and not proof.verdicts
