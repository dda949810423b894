"""How the CPU kernels are built, chosen and run, on machines that lack one thing or another."""

import ctypes
import os
import sys

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from planning import CPU, named, run_cast
from products import assert_is_product
from support import E4M3, assert_equal, run_python, weight

import float8
from float8 import reference
from float8.contract.controls import Patch
from float8.kernels.casts.problems import Dequantize
from float8.kernels.registry import cached_plan
from float8.kernels.runtime.cpu import compiler, loading
from float8.kernels.specs import specs_of

BF16, AMX = "avx512_bf16", "avx512_bf16 amx_bf16"

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
on_x86 = pytest.mark.skipif(torch.cpu.get_capabilities()["architecture"] != "x86_64", reason="needs an x86 compiler")


@pytest.fixture
def forgetful():
    """Nothing that was learnt about the machine comes into the test, or leaves it."""
    caches = compiler.find_compiler, loading.processor_refusal, loading.function_or_error, cached_plan
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def job():
    return Dequantize(torch.randn(3, 40).to(E4M3), torch.rand(3, 1), (1, 0), torch.float32)


def newly_loaded(job, *patch):
    """The portable kernel's result, from a library that comes from the disk cache or the compiler."""
    loading.function_or_error.cache_clear()
    device = CPU._replace(edited_files=Patch("dequantize.cpp", *patch).files()) if patch else CPU
    return run_cast(named("cpu_portable_dequantize"), job, device)


def cpu_lines(explanation):
    return "\n".join(" ".join(line.split()) for line in repr(explanation).splitlines() if " cpu_" in line)


def pretend(monkeypatch, capability, extensions="", may_use_amx=True):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(extensions.split(), True))
    monkeypatch.setattr(loading, "_may_use_amx", lambda: may_use_amx)
    loading.processor_refusal.cache_clear()


@on_x86
def test_explain_shows_each_instruction_set(forgetful, monkeypatch):
    pretend(monkeypatch, "AVX2")
    assert_expected_inline(
        cpu_lines(float8.explain(torch.randn(40, 64), weight(8, 64))),
        """\
cpu_avx512_decode needs AVX512, and torch runs this processor as AVX2
cpu_avx512_amx_gemm needs AVX512, and torch runs this processor as AVX2
cpu_avx512_bf16_gemm needs AVX512, and torch runs this processor as AVX2
cpu_avx512_bf16_matmul needs AVX512, and torch runs this processor as AVX2
cpu_avx512_matmul needs AVX512, and torch runs this processor as AVX2
cpu_avx2_decode takes at most 32 rows, not 40
* cpu_avx2_matmul runs
cpu_portable_decode takes at most 32 rows, not 40
cpu_portable_matmul could run, but comes later""",
    )


@on_x86
@pytest.mark.parametrize(
    ("capability", "extensions", "m", "dtype", "granularity", "kernel"),
    [
        ("AVX512", AMX, 4, torch.bfloat16, "row", "cpu_avx512_decode"),
        ("AVX512", AMX, 5, torch.bfloat16, "row", "cpu_avx512_amx_gemm"),
        ("AVX512", AMX, 4096, torch.bfloat16, "block", "cpu_avx512_amx_gemm"),
        ("AVX512", BF16, 6, torch.bfloat16, "row", "cpu_avx512_decode"),
        ("AVX512", BF16, 9, torch.bfloat16, "row", "cpu_avx512_bf16_gemm"),
        ("AVX512", BF16, 17, torch.bfloat16, (1, 32), "cpu_avx512_bf16_gemm"),
        ("AVX512", AMX, 9, torch.bfloat16, (3, 20), "cpu_avx512_bf16_matmul"),
        ("AVX512", AMX, 33, torch.float16, "row", "cpu_avx512_matmul"),
        ("AVX512", "", 32, torch.bfloat16, "block", "cpu_avx512_decode"),
        ("AVX512", "", 33, torch.bfloat16, "row", "cpu_avx512_matmul"),
        ("AVX2", AMX, 32, torch.bfloat16, "tensor", "cpu_avx2_decode"),
        ("AVX2", "", 1, torch.float32, (3, 20), "cpu_avx2_matmul"),
        ("AVX2", "", 1, torch.float64, "row", "reference"),
        ("DEFAULT", "", 1, torch.float16, "row", "cpu_portable_decode"),
    ],
)
def test_choice_on_other_processors(forgetful, monkeypatch, capability, extensions, m, dtype, granularity, kernel):
    w = weight(8, 200, granularity=granularity, dtype=dtype)
    pretend(monkeypatch, capability, extensions)
    assert float8.explain(torch.zeros(m, 200, dtype=dtype), w).kernel == kernel


@on_x86
@pytest.mark.parametrize("name", [name[:-4] for name in compiler.read_sources() if name.endswith(".cpp")])
def test_avx512_builds_on_any_x86_machine(name):
    assert loading.Library(name, compiler.AVX512).build_refusal(CPU) is None


@on_x86
@pytest.mark.parametrize(
    ("extensions", "may_use_amx", "reason"),
    [
        ("", True, "needs a processor with AVX512-BF16"),
        (BF16, True, "needs a processor with AMX"),
        (AMX, False, "needs AMX, which the system does not let this process use"),
    ],
)
def test_an_extension_that_cannot_be_used_never_runs(forgetful, monkeypatch, extensions, may_use_amx, reason):
    x, w = torch.ones(16, 64, dtype=torch.bfloat16), weight(8, 64, dtype=torch.bfloat16)
    pretend(monkeypatch, "AVX512", extensions, may_use_amx)
    assert float8.explain(x, w).refusals["cpu_avx512_amx_gemm"] == reason
    with pytest.raises(RuntimeError, match=reason):
        loading.Library("amx_gemm", compiler.AVX512).load(CPU)


def test_an_instruction_set_that_the_processor_lacks_never_runs(forgetful, monkeypatch, job):
    pretend(monkeypatch, "AVX2")
    with pytest.raises(RuntimeError, match="needs AVX512, and torch runs this processor as AVX2"):
        run_cast(named("cpu_avx512_dequantize"), job)


def test_without_a_compiler_plain_torch_answers_and_explain_says_why(tmp_path):
    code = """
        import torch, float8
        w = float8.quantize(torch.full((4, 64), 448.0))
        x = torch.ones(1, 64)
        explanation = float8.explain(x, w)
        print(torch.nn.functional.linear(x, w).tolist(), float8.stochastic_round(x).float().sum().item())
        print(explanation.kernel, explanation.refusals["cpu_portable_decode"], sep=": ")
    """
    assert_expected_inline(
        run_python(code, PATH=str(tmp_path), CXX=""),
        """\
[[28672.0, 28672.0, 28672.0, 28672.0]] 64.0
reference: needs a C++ compiler: install g++ or clang++, or name one in CXX""",
    )


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "needs a C++ compiler, and CXX names '{cxx}', which was not found"),
        ("exit 3", "{cxx} does not run (exit status 3)"),
        (
            '[ "$1" = --version ] || { echo "a.h:1: error: too old" >&2; exit 1; }',
            "{cxx} fails on dequantize.cpp (too old)",
        ),
        ('[ "$1" = --version ] || { for last; do :; done; echo junk > "$last"; }', "cannot be built or loaded ("),
    ],
)
def test_a_broken_compiler_is_a_refusal(forgetful, monkeypatch, tmp_path, job, script, reason):
    cxx = tmp_path / "cxx"
    if script:
        cxx.write_text(f"#!/bin/sh\n{script}\n")
        cxx.chmod(0o755)
    monkeypatch.setenv("CXX", str(cxx))
    monkeypatch.setenv("FLOAT8_CACHE_DIR", str(tmp_path))
    assert named("cpu_portable_dequantize").trial(specs_of(job)).startswith(reason.format(cxx=cxx))


def test_the_cache_spares_the_compiler_until_it_is_damaged(monkeypatch, tmp_path, job):
    builds, build = [], compiler.compile_library
    monkeypatch.setattr(compiler, "compile_library", lambda *what: builds.append(what) or build(*what))
    monkeypatch.setenv("FLOAT8_CACHE_DIR", str(tmp_path / "a folder"))
    expected = newly_loaded(job)
    assert_equal(newly_loaded(job), expected)
    assert len(builds) == 1
    (stored,) = (tmp_path / "a folder").iterdir()
    stored.write_bytes(stored.read_bytes()[:1000])
    assert_equal(newly_loaded(job), expected)
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_only_costs_time(monkeypatch, tmp_path, job):
    (tmp_path / "file").touch()  # permissions would not stop root
    monkeypatch.setenv("FLOAT8_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert_equal(newly_loaded(job), reference.dequantize(*job))


def test_a_temporary_folder_that_forbids_code(monkeypatch, tmp_path, job):
    def load(path, open_library=ctypes.CDLL):
        if "float8_kernel" in path and not path.startswith(str(tmp_path)):
            raise OSError("failed to map segment from shared object")
        return open_library(path)

    monkeypatch.setenv("FLOAT8_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(ctypes, "CDLL", load)
    assert_equal(newly_loaded(job), reference.dequantize(*job))


def test_entries_from_other_sources_leave_the_shipped_ones_alone(job):
    expected = reference.dequantize(*job)
    assert_equal(newly_loaded(job, "= DECODED_UNIT", "= 2 * DECODED_UNIT"), 2 * expected)
    assert_equal(newly_loaded(job), expected)
    with pytest.raises(RuntimeError, match=r"fails on dequantize\.cpp(?s:.*)MISSPELT"):
        newly_loaded(job, "= DECODED_UNIT", "= MISSPELT")


@pytest.mark.parametrize("m", [1, 100])
def test_a_product_makes_no_dense_copy_of_the_weight(m):
    w, x = float8.quantize(torch.randn(4096, 2048).bfloat16()), torch.randn(m, 2048).bfloat16()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        y = F.linear(x, w)
    assert y.nbytes <= max(event.cpu_memory_usage for event in profile.events() if "empty" in event.name) <= w.numel()
    assert_is_product(y, x, w)


@on_linux
@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two cores")
def test_kernels_share_torchs_threads_and_outlive_a_fork():
    code = """
        import os, signal, torch, float8
        def threads():
            return len(os.listdir("/proc/self/task"))

        torch.set_num_threads(1)
        w, x, at_first = float8.quantize(torch.randn(1024, 1024)), torch.randn(1, 1024), threads()
        y = torch.nn.functional.linear(x, w)
        print(threads() - at_first, end=" ")
        torch.set_num_threads(2)
        at_first = threads()
        torch.nn.functional.linear(x, w)
        print(threads() - at_first, end=" ")
        torch.ones(2**20).exp()
        print(threads() - at_first, end=" ", flush=True)
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(0 if torch.equal(torch.nn.functional.linear(x, w), y) else 1)
        print(os.wait()[1])
    """
    assert run_python(code) == "0 1 1 0"
