"""Which kernel each machine gets. Other machines are faked, since a refusal only reads a description."""

import functools
import math
import re
import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from planning import NoFp8Arithmetic, matmul_of, named, operands_of
from products import assert_is_product
from support import E4M3, FNUZ, FP8_DTYPES, weight
from torch.utils._python_dispatch import TorchDispatchMode

import float8
from float8 import reference
from float8.kernels import casts, proof, specs
from float8.kernels.casts import plain
from float8.kernels.gemm import MATMUL, fallback, precompile, scaled_mm
from float8.kernels.gemm.cuda import decode, sm90_gemm, sm90_mixed_gemm
from float8.kernels.gemm.problem import Matmul, WeightLayout
from float8.kernels.registry import cached_plan
from float8.kernels.runtime import dry_run
from float8.kernels.runtime.cuda import compiler, launch
from float8.kernels.runtime.device import Device, describe


@pytest.fixture(autouse=True)
def fresh_plans():
    cached_plan.cache_clear()
    yield
    cached_plan.cache_clear()


@pytest.fixture
def every_mode_works(monkeypatch):
    monkeypatch.setattr(scaled_mm, "probe", lambda route, product: None)
    monkeypatch.setattr(proof, "failure", lambda *job: None)
    monkeypatch.setattr(compiler, "nvrtc_refusal", lambda capability: None)


# An A100, an RTX 3090, 4090 and 5090, and a B200.
GPUS = {80: (108, 1410, 2e6), 86: (82, 1695, 9.4e5, True), 89: (128, 2520, 1e6, True), 120: (170, 2410, 1.8e6, True)}
GPUS[100] = 148, 1965, 7.7e6
L40, GB10 = (89, 142, 2520, 8.64e5), (121, 48, 2400, 2.73e5)


def product(capability=90, m=1024, n=4096, k=4096, block=(1, 0), weight_dtype=E4M3, weight_is_aligned=True, **changes):
    layout = WeightLayout(n, weight_dtype, (k, 1), weight_is_aligned, (1, 1), has_bias=False)
    device = Device(torch.device("cuda", 0), capability, *GPUS.get(capability, (132,)))
    return replace(Matmul(device, (m,), k, torch.bfloat16, (layout,), block, "auto"), **changes)


def test_a_gpu_that_reports_no_memory_clock_gets_kernels(every_mode_works, monkeypatch):
    thor = mock.Mock(major=11, minor=0, multi_processor_count=20, clock_rate=0, memory_clock_rate=0, memory_bus_width=0)
    thor.name = "NVIDIA Thor"
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: thor)
    device = describe.__wrapped__(torch.device("cuda", 0))
    assert not any(MATMUL.choose(product(m=m, device=device)).is_reference for m in (1, 64, 65, 512))


def test_each_gpu_gets_its_kernels(every_mode_works, monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.13.0"))

    def row(capability):
        cases = [{"m": 1}, {"m": 100}, {"m": 8192}, {"block": (128, 128)}, {"block": (0, 0), "activations": "static"}]
        cases += [{"block": (1, 32)}, {"m": 1, "block": (1, 32), "activations": "dynamic"}]
        return f"sm{capability}: " + " ".join(MATMUL.choose(product(capability, **case)).name for case in cases)

    assert_expected_inline(
        "\n".join(map(row, (75, 80, 86, 89, 90, 100, 120))),
        """\
sm75: dequantize_matmul dequantize_matmul dequantize_matmul dequantize_matmul dequantize_matmul dequantize_matmul dequantize_matmul
sm80: cuda_decode cuda_mma_mixed_gemm dequantize_matmul cuda_mma_mixed_gemm rounded_matmul dequantize_matmul rounded_matmul
sm86: cuda_decode cuda_mma_mixed_gemm dequantize_matmul cuda_mma_mixed_gemm rounded_matmul dequantize_matmul rounded_matmul
sm89: cuda_decode cuda_mma_gemm scaled_mm_row cuda_mma_gemm scaled_mm_tensor cuda_mma_gemm_mxfp8 cuda_mma_gemm_mxfp8
sm90: cuda_decode sm90_gemm sm90_gemm sm90_gemm sm90_gemm sm90_dequant_gemm rounded_matmul
sm100: cuda_decode scaled_mm_row scaled_mm_row dequantize_matmul scaled_mm_tensor scaled_mm_mxfp8 rounded_matmul
sm120: cuda_decode cuda_mma_gemm cuda_mma_gemm cuda_mma_gemm cuda_mma_gemm cuda_mma_gemm_mxfp8 cuda_mma_gemm_mxfp8""",
    )


@pytest.mark.parametrize(
    ("changes", "kernel"),
    [
        ({"m": 16, "activations": "none"}, "cuda_decode"),
        ({"m": 8, "n": 28672}, "cuda_decode"),
        ({"m": 9, "n": 28672}, "sm90_mixed_gemm"),
        ({"m": 17, "n": 3072}, "sm90_mixed_gemm"),
        ({"m": 17, "n": 1024, "weight_dtype": FNUZ}, "cuda_decode"),
        ({"m": 17, "n": 1024, "activations": "dynamic"}, "sm90_gemm"),
        ({"m": 17, "n": 28672}, "sm90_gemm"),
        ({"m": 511, "n": 256, "k": 256}, "sm90_mixed_gemm"),
        ({"m": 512, "n": 256, "k": 256}, "sm90_gemm"),  # as in compiled code
        ({"m": 1, "activations": "dynamic"}, "sm90_gemm"),
        ({"m": 128, "activations": "none", "block": (1, 64)}, "sm90_mixed_gemm"),
        ({"m": 128, "activations": "none", "weight_dtype": FNUZ}, "cuda_mma_mixed_gemm"),
        ({"m": 512, "activations": "none"}, "sm90_mixed_gemm"),
        ({"m": 8192, "activations": "none"}, "sm90_dequant_gemm"),
        ({"dtype": torch.float32}, "scaled_mm_row"),
        ({"fast_accumulation": True}, "sm90_gemm"),
        ({"fast_accumulation": True, "m": 8192}, "scaled_mm_row"),
        ({"n": 13}, "dequantize_matmul"),
        ({"k": 4099, "m": 100}, "cuda_decode"),
        ({"weight_is_aligned": False}, "dequantize_matmul"),
        ({"weight_dtype": FNUZ}, "dequantize_matmul"),
        ({"block": (1, 128)}, "sm90_gemm"),
        ({"block": (1, 32)}, "sm90_dequant_gemm"),
        ({"block": (1, 32), "m": 64}, "sm90_mixed_gemm"),
        ({"block": (1, 32), "m": 1}, "cuda_decode"),
        ({"block": (1, 32), "activations": "dynamic"}, "rounded_matmul"),
        ({"m": 1, "activations": "dynamic", "weight_dtype": FNUZ}, "dequantize_matmul"),
        ({"block": (1, 16)}, "dequantize_matmul"),
        ({"m": 0}, "reference"),
    ],
)
def test_hopper_passes_on_what_a_kernel_refuses(every_mode_works, changes, kernel):
    assert MATMUL.choose(product(**changes)).name == kernel


def test_without_nvrtc_torch_answers(every_mode_works, monkeypatch):
    monkeypatch.setattr(compiler, "nvrtc_refusal", lambda capability: "NVRTC does not load")
    assert [MATMUL.choose(product(m=m)).name for m in (1, 1024)] == ["dequantize_matmul", "scaled_mm_row"]


def test_a_build_without_row_wise_scaling_is_asked_once(monkeypatch):
    calls = []

    def refuse(*args, **kwargs):
        calls.append(args)
        raise RuntimeError("Rowwise scaling is not currently supported on your device\nmore")

    monkeypatch.setattr(float8._compat._torch, "scaled_mm", refuse)
    ada = Device(torch.device("cpu"), 89, 17)
    row_wise = named("scaled_mm_row")
    reasons = {row_wise.trial(product(m=m, n=n, device=ada)) for m in (500, 900) for n in (1024, 2048)}
    assert reasons == {"this torch build refuses it: Rowwise scaling is not currently supported on your device"}
    assert len(calls) == 1


def test_explain(every_mode_works, monkeypatch):
    w = weight(32, 64, dtype=torch.bfloat16)
    monkeypatch.setattr(specs, "describe", lambda device: Device(torch.device("cuda", 0), 86, 84))
    monkeypatch.setattr(
        MATMUL,
        "kernels",
        [entry for entry in MATMUL.kernels if not re.search("cpu|sm90_grouped|cuda_grouped", entry.name)],
    )
    explanation = float8.explain(torch.ones(200, 64).bfloat16(), w)
    assert_expected_inline(
        repr(explanation),
        """\
  sm90_mixed_gemm      needs sm90, and this GPU is sm86
  sm90_gemm            needs fp8 tensor cores (sm89 or newer), and this GPU is sm86
  sm90_dequant_gemm    needs sm90, and this GPU is sm86
  cuda_decode          takes at most 128 rows for each weight, not 200
* cuda_mma_mixed_gemm  runs
  cuda_mma_gemm        needs fp8 tensor cores (sm89 or newer), and this GPU is sm86
  cuda_mma_gemm_mxfp8  needs fp8 tensor cores (sm89 or newer), and this GPU is sm86
  scaled_mm_tensor     needs fp8 tensor cores (sm89 or newer), and this GPU is sm86
  scaled_mm_row        needs fp8 tensor cores (sm89 or newer), and this GPU is sm86
  scaled_mm_block      needs fp8 tensor cores (sm89 or newer), and this GPU is sm86
  scaled_mm_mxfp8      needs block-scaled tensor cores (sm100 or newer)
  rounded_matmul       needs activations that have yet to be rounded, and always must be
  dequantize_matmul    could run, but comes later
  reference            could run, but comes later
  reference_grouped    takes only stacked experts""",
    )


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [0, 75])
@pytest.mark.parametrize("activations", ["auto", "dynamic"])
def test_an_old_gpu_is_answered_correctly(monkeypatch, capability, activations):
    monkeypatch.setattr(specs, "describe", lambda device: Device(device, capability, 40))
    w = weight(70, 272, granularity="block", activations=activations, dtype=torch.float16, device="cuda")
    x = torch.randn(300, 272, dtype=torch.float16, device="cuda")
    assert float8.explain(x, w).kernel == "dequantize_matmul"
    assert_is_product(F.linear(x, w), x, w)


@pytest.mark.parametrize("fp8", FP8_DTYPES)
@pytest.mark.parametrize("entry", [fallback.DEQUANTIZED, fallback.REFERENCE], ids=lambda kernel: kernel.name)
def test_the_fallbacks_need_no_fp8_support_and_work_in_pieces(monkeypatch, entry, fp8):
    monkeypatch.setattr(fallback, "SCRATCH_BYTES", 4000)
    monkeypatch.setattr(fallback.casts, "dequantize", reference.dequantize)
    w, x, bias = weight(70, 50, granularity=(3, 20), fp8=fp8), torch.randn(33, 50), torch.randn(70)
    operands = operands_of(x, w, bias)
    multiply = entry.plan(matmul_of(operands))
    with NoFp8Arithmetic():
        (result,) = multiply(operands)
    assert_is_product(result, x, w, bias)


@pytest.mark.parametrize("granularity", ["row", "block"])
def test_the_plain_path_takes_a_handful_of_operators(monkeypatch, granularity):
    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += not op.is_view and "empty" not in str(op)
            return op(*args, **kwargs or {})

    monkeypatch.setattr(fallback.casts, "dequantize", plain.dequantize)
    w = float8.quantize(torch.empty(4096, 4096, dtype=torch.float16, device="meta"), float8.Recipe(granularity))
    operands = operands_of(torch.empty(1, 4096, dtype=torch.float16, device="meta"), w)
    with Counter() as operators:
        fallback.DEQUANTIZED.plan(matmul_of(operands))(operands)
    assert operators.count == 3


@pytest.mark.parametrize(("version", "is_refused"), [("2.11.0+cu130", True), ("2.12.0", False)])
def test_the_row_wise_kernel_that_can_hang_on_sm89_is_not_taken(monkeypatch, version, is_refused):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    row_wise = named("scaled_mm_row")
    assert [bool(row_wise.refusal(product(capability))) for capability in (89, 120)] == [is_refused, False]


@pytest.mark.parametrize(("tilings", "most_rows"), [(sm90_gemm, 8192), (sm90_mixed_gemm, sm90_mixed_gemm.MOST_ROWS)])
def test_a_new_batch_size_seldom_needs_a_new_kernel(tilings, most_rows):
    assert len({tilings.KERNEL.best_tiling(product(m=m)) for m in range(17, most_rows + 1, 3)}) <= 16


@pytest.mark.parametrize(
    ("globs", "kernels"),
    [
        ("sm90_gemm", ["cuda_decode", "sm90_mixed_gemm", "scaled_mm_row"]),
        ("sm90_*", ["cuda_decode", "cuda_mma_mixed_gemm", "scaled_mm_row"]),
        (" sm90_* , scaled_mm*,", ["cuda_decode", "cuda_mma_mixed_gemm", "dequantize_matmul"]),
        ("*", ["reference"] * 3),
    ],
)
def test_a_user_can_step_around_kernels(every_mode_works, monkeypatch, globs, kernels):
    monkeypatch.setenv("FLOAT8_DISABLED_KERNELS", globs)
    assert [MATMUL.choose(product(m=m)).name for m in (1, 100, 1024)] == kernels


def test_disabled_kernels_are_explained_and_results_stay_right(device, monkeypatch):
    monkeypatch.setenv("FLOAT8_DISABLED_KERNELS", "*")
    w, x = weight(48, 64, activations="dynamic", device=device), torch.randn(3, 64, device=device)
    assert float8.explain(x, w).refusals["cuda_decode"] == "FLOAT8_DISABLED_KERNELS names it"
    assert [kernel.name for kernel in casts.DEQUANTIZE.kernels if not kernel.disabled_reason()] == [
        "reference_dequantize"
    ]
    assert_is_product(F.linear(x, w), x, w)


def test_a_glob_that_matches_no_kernel_is_pointed_out(every_mode_works, monkeypatch):
    monkeypatch.setenv("FLOAT8_DISABLED_KERNELS", "sm90_gemm,sm90gemm")
    with pytest.warns(UserWarning, match="has sm90gemm, which no kernel matches. They are .*, sm90_mixed_gemm, "):
        MATMUL.choose(product())


@pytest.mark.parametrize(("n", "k"), [(1024, 4096), (4096, 4096), (4096, 14336)])
def test_what_longer_prompts_need_is_compiled_ahead(every_mode_works, monkeypatch, tmp_path, n, k):
    compiled = []
    monkeypatch.setenv("FLOAT8_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(precompile, "MOST_THREADS", 2)
    monkeypatch.setattr(launch, "compiled", lambda variant, capability: compiled.append(variant))
    monkeypatch.setattr(precompile, "_jobs", type(precompile._jobs)())
    precompile.for_other_row_counts(MATMUL, product(n=n, k=k))
    while workers := [thread for thread in threading.enumerate() if thread.name == "float8-precompile"]:
        workers[0].join()
    problems = (product(m=m, n=n, k=k) for m in range(1, 4097, 7))
    plans = (functools.partial(MATMUL.prepare, MATMUL.ranked(p)[0], p) for p in problems)
    needed = {each.variant for plan in plans for each in dry_run.needed_by(plan)}
    assert needed <= set(compiled) and len(compiled) == len(set(compiled))


def test_the_search_for_what_to_compile_ahead_is_kept_on_disk(every_mode_works, monkeypatch, tmp_path):
    def rows_and_whether_it_searched():
        with mock.patch.object(MATMUL, "ranked", wraps=MATMUL.ranked) as ranked:
            return precompile._rows_that_change_the_code(MATMUL, product()), ranked.called

    monkeypatch.setenv("FLOAT8_CACHE_DIR", str(tmp_path))
    rows, searched = rows_and_whether_it_searched()
    assert searched and rows_and_whether_it_searched() == (rows, False)
    monkeypatch.setenv("FLOAT8_DISABLED_KERNELS", "sm90_*")
    assert rows_and_whether_it_searched()[0] != rows


def test_an_upgrade_of_torch_or_of_float8_searches_again(every_mode_works, monkeypatch, tmp_path):
    def searches_with(version, code):
        monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
        (tmp_path / "costs.py").write_text(code)
        precompile._digest_of_code.cache_clear()
        with mock.patch.object(MATMUL, "ranked", wraps=MATMUL.ranked) as ranked:
            precompile._rows_that_change_the_code(MATMUL, product(89))
        return ranked.called

    assert (precompile._KERNELS_FOLDER / "costs.py").exists()
    monkeypatch.setenv("FLOAT8_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(precompile, "_KERNELS_FOLDER", tmp_path)
    releases = ("2.11.0", "old"), ("2.11.0", "old"), ("2.13.0", "old"), ("2.13.0", "new")
    assert [searches_with(*release) for release in releases] == [True, False, True, True]


@pytest.mark.parametrize("is_transient", [False, True])
def test_only_a_lasting_weight_has_kernels_compiled_ahead_for_rounded_rows(every_mode_works, monkeypatch, is_transient):
    monkeypatch.setattr(precompile, "for_other_row_counts", ask := mock.Mock())
    p = product(80, m=64, activations="dynamic", is_transient=is_transient)
    assert MATMUL.choose(p).name == "rounded_matmul"
    dry_run.needed_by(lambda: MATMUL.prepare_best(p))
    assert [call.args[1].activations for call in ask.call_args_list] == ([] if is_transient else ["none"])


@pytest.mark.parametrize(
    ("card", "m", "n", "disabled", "kernel"),
    [
        (L40, 512, 4096, "", "cuda_mma_gemm_mxfp8"),
        (L40, 8192, 1024, "", "dequantize_matmul"),
        (GB10, 511, 4096, "", "cuda_mma_gemm_mxfp8"),
        (GB10, 8192, 4096, "", "cuda_mma_gemm_mxfp8"),
        (GB10, 8192, 4096, "cuda_mma_gemm_mxfp8", "scaled_mm_mxfp8"),
    ],
)
def test_groups_of_32_take_what_should_be_fastest_with_any_scales(
    every_mode_works, monkeypatch, card, m, n, disabled, kernel
):
    monkeypatch.setenv("FLOAT8_DISABLED_KERNELS", disabled)
    p = product(m=m, n=n, block=(1, 32), device=Device(torch.device("cuda", 0), *card))
    assert MATMUL.choose(p).name == kernel


@pytest.mark.parametrize("resident", range(1, 8))
def test_resident_blocks_fit_although_their_shared_memory_is_rounded_up(resident):
    allocated = math.ceil((compiler.shared_bytes_per_block(product().device, resident) + 1024) / 128) * 128
    assert 227 * 1024 < resident * allocated <= 228 * 1024


@pytest.mark.parametrize("block", [(1, 0), (128, 128)])
@pytest.mark.parametrize("sizes", [[4096], [6144], [28672], [4096, 1024, 1024], [14336, 14336]])
@pytest.mark.parametrize("m", [1, 8, 12, 16])
def test_decode_leaves_no_tile_of_x_empty(m, sizes, block):
    siblings = product(m=m, block=block, weights=tuple(product(n=n).weight for n in sizes))
    assert 8 * (decode.KERNEL.best_tiling(siblings).x_tiles - 1) < m


@pytest.mark.parametrize("k", [2048, 3072, 4096, 14336])
def test_up_to_eight_rows_always_take_decode_with_one_tiling(every_mode_works, k):
    for n in range(1024, 32769, 1024):
        problems = [product(m=m, n=n, k=k) for m in (1, 5, 8)]
        assert {MATMUL.choose(each) for each in problems} == {decode.KERNEL}
        assert len({decode.KERNEL.best_tiling(each) for each in problems}) == 1


@pytest.mark.parametrize("kernel", [decode.KERNEL, fallback.REFERENCE], ids=lambda kernel: kernel.name)
def test_for_one_row_too_the_first_of_the_lowest_estimates_wins(every_mode_works, monkeypatch, kernel):
    planted = replace(kernel, name="planted", estimate=lambda p: 0)
    monkeypatch.setattr(MATMUL, "kernels", [planted, *MATMUL.kernels])
    assert MATMUL.ranked(product(m=1, n=48, k=1024))[:2] == [planted, decode.KERNEL]


@pytest.mark.parametrize(("k", "resident", "other"), [(14336, 1, 2), (2048, 2, 1)])
def test_of_two_tilings_with_one_estimate_only_a_long_sum_takes_the_deeper_pipeline(k, resident, other):
    problem = product(m=64, k=k, activations="none")
    tiling = sm90_mixed_gemm.KERNEL.best_tiling(problem)
    twin = replace(tiling, resident=other)
    assert tiling.resident == resident
    assert twin in sm90_mixed_gemm.TILINGS
    assert twin.microseconds(problem) == tiling.microseconds(problem)


@pytest.mark.parametrize(("n", "k"), [(9216, 3072), (18944, 3584)])
def test_hopper_keeps_its_own_kernel_just_past_a_tile(every_mode_works, n, k):
    assert {MATMUL.choose(product(m=m, n=n, k=k)).name for m in range(513, 2048, 128)} == {"sm90_gemm"}
