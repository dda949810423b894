"""The cases and controls of `float8 check`, and the command itself."""

import re
import sys
import types
from dataclasses import replace

import pytest
import torch
from support import run_python
from sweeps import sample

from float8.cli import main
from float8.contract import registry, runner, sanitize
from float8.contract.controls import Bug, Control, Patch
from float8.contract.memory import Memory
from float8.kernels import casts
from float8.kernels.gemm import MATMUL
from float8.kernels.kernel import torch_kernel
from float8.kernels.registry import OPERATIONS, Operation
from float8.kernels.runtime.device import describe

KERNELS = {kernel.name: kernel for kernel in registry.subjects()}
CONTROLS = registry.controls()
CPU = describe(torch.device("cpu"))
QUICK = ["check", "--device", "cpu", "--only", "reference", "reference_dequantize"]


def on_both_devices(items, name_of, chosen=None):
    """Each item on each device that might run its kernel. On a CPU, only the `chosen` ones are run."""
    for item in items:
        name = name_of(item)
        if name.startswith(("cpu_", "reference", "unsorted")) and (chosen is None or item in chosen):
            yield pytest.param(item, "cpu", id=f"{name}-cpu")
        if not name.startswith("cpu_"):
            yield pytest.param(item, "cuda", id=f"{name}-cuda", marks=pytest.mark.gpu)


def described(device):
    return describe(torch.zeros((), device=device).device)


@pytest.mark.parametrize(("kernel", "where"), list(on_both_devices(KERNELS.values(), lambda kernel: kernel.name)))
def test_kernel(kernel, where):
    registry.build_ahead([kernel], [], described(where))
    verdict, text = runner.check_kernel(kernel, described(where))
    if verdict == "skip" and not kernel.name.startswith("reference"):
        pytest.skip(text)
    assert verdict == "pass", text


# Each bug in a CPU's kernel takes a build of its own.
ON_A_CPU = [control for control in CONTROLS if control.kernel == "reference"]
ON_A_CPU += sample((control for control in CONTROLS if control.kernel.startswith("cpu_portable")), 2)
ON_A_CPU += sample((control for control in CONTROLS if control.kernel.startswith("cpu_avx512")), 1)


@pytest.mark.parametrize(("control", "where"), list(on_both_devices(CONTROLS, lambda each: each.kernel, ON_A_CPU)))
def test_control(control, where):
    kernel, device = KERNELS[control.kernel], described(where)
    unpatched = runner.check_control(control._replace(plant=lambda *unchanged: unchanged), kernel, device)
    if not runner.applies(control, device) or unpatched.text.startswith(("needs", "this torch build")):
        pytest.skip("this machine cannot have the bug")
    assert "stays within" in unpatched.text
    verdict, text = runner.check_control(control, kernel, device)
    assert verdict == "caught", text


@pytest.mark.gpu
def test_the_cases_for_the_sanitizer():
    assert sanitize.launch_all(sanitize.chosen_subjects(described("cuda")), described("cuda")) == 0


def test_the_contract_covers_the_registry():
    assert [subject.kernel for subject in KERNELS.values()] == [
        kernel for each in OPERATIONS for kernel in each.kernels
    ]
    assert {control.kernel for control in CONTROLS} <= set(KERNELS)
    assert all(control.plant.files() for control in CONTROLS if isinstance(control.plant, Patch))


def test_a_new_operation_is_checked_and_explained_with_no_further_step(monkeypatch, capsys):
    contract = types.SimpleNamespace(cases=lambda *_: KERNELS["reference_dequantize"].cases[:2], CONTROLS=[])
    monkeypatch.setitem(sys.modules, "new_contract", contract)
    new = Operation("new", [torch_kernel("reference_new", casts.reference.dequantize)], "new_contract")
    try:
        assert main(["check", "--device", "cpu", "--only", "reference_new"]) == 0
    finally:
        OPERATIONS.remove(new)
    assert re.search(r"pass +reference_new +shapes 2; exact", capsys.readouterr().out)
    assert repr(new.explain(contract.cases()[0].call(Memory(CPU.handle)))) == "* reference_new  runs"


def test_a_new_kernel_is_checked_with_no_further_step(monkeypatch, capsys):
    new = replace(KERNELS["reference"].kernel, name="new")
    monkeypatch.setattr(MATMUL, "kernels", [new, *MATMUL.kernels])
    assert main(["check", "--device", "cpu", "--only", "new"]) == 0
    assert re.search(r"pass +new +non-finite \d+, repeat \d+, shapes \d+, sums \d+", capsys.readouterr().out)


def test_a_disabled_kernel_is_skipped(monkeypatch, capsys):
    monkeypatch.setenv("FLOAT8_DISABLED_KERNELS", "cpu_*")
    assert main(["check", "--device", "cpu", "--only", "cpu_portable_dequantize", "reference_dequantize"]) == 0
    assert re.search("skip +cpu_portable_dequantize +FLOAT8_DISABLED_KERNELS names it", capsys.readouterr().out)


def test_the_command(capsys):
    assert main(QUICK) == 0
    lines = capsys.readouterr().out.splitlines()
    assert f"torch {torch.__version__}" in lines[0]
    assert re.fullmatch(r"pass +reference_dequantize +non-finite \d+, repeat \d+, shapes \d+; exact", lines[2])
    assert lines[-1] == "SUMMARY: 2 kernels, 2 pass, 0 fail; 4 controls, 4 caught, 0 missed"


def test_a_failure_names_its_case_and_hides_nothing(monkeypatch, capsys):
    def too_large(*arguments):
        return casts.reference.dequantize(*arguments) * 1.01

    def crashes(*arguments):
        raise RuntimeError("it broke")

    broken = [torch_kernel("crashes", crashes), torch_kernel("too_large", too_large)]
    monkeypatch.setattr(casts.DEQUANTIZE, "kernels", [*broken, *casts.DEQUANTIZE.kernels])
    assert main(["check", "--device", "cpu", "--only", "crashes", "too_large", "reference_dequantize"]) == 1
    out = capsys.readouterr().out
    assert "    repeat: rows=131 columns=1032 block=(128, 128): RuntimeError: it broke\n" in out
    assert re.search(
        r"    shapes: rows=4 columns=1024 block=\(0, 0\): out\[\d+, \d+\] is \S+, not \S+ \(\d+ of 4096", out
    )
    assert out.endswith("SUMMARY: 3 kernels, 1 pass, 2 fail; 0 controls, 0 caught, 0 missed\n")


@pytest.mark.parametrize("plant", [lambda *unchanged: unchanged, Patch("decode.cpp", "no such text", "")])
def test_a_control_that_is_harmless_or_does_not_apply_is_missed(plant, monkeypatch, capsys):
    monkeypatch.setattr(registry, "controls", lambda: [Control("reference", Bug("nothing"), plant)])
    assert main(QUICK) == 1
    assert capsys.readouterr().out.endswith("1 controls, 0 caught, 1 missed\n")


def test_a_kernel_cannot_pass_by_refusing_a_gate():
    kernel = KERNELS["reference"]
    entry = replace(kernel.kernel, refusal=lambda product: "too long" if product.k > 4000 else None)
    verdict, text = runner.check_kernel(kernel._replace(kernel=entry), CPU)
    assert (verdict, text.splitlines()[1:]) == ("FAIL", ["    sums: it accepts none of this gate's cases"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "abacus"], "cannot use the device 'abacus'"),
        (["--device", "cuda:99"], "cannot use the device 'cuda:99'"),
        (["--device", "meta"], "cannot use the device 'meta'"),
        (["--only", "gemm"], "no kernel is called gemm; they are cpu_avx2_decode, "),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(["check", *arguments]) == 1
    assert capsys.readouterr().err.startswith(f"float8: error: {message}")


def test_checking_nothing_is_no_success(capsys):
    assert main(["check", "--device", "cpu", "--only", "sm90_gemm"]) == 1
    assert re.search("skip +sm90_gemm +needs an NVIDIA GPU", capsys.readouterr().out)


def test_a_kernel_that_does_not_compile_fails(monkeypatch, capsys):
    monkeypatch.setattr(
        "float8.cli.check.describe", lambda _: CPU._replace(edited_files=(("dequantize.cpp", "nonsense"),))
    )
    assert main(["check", "--device", "cpu", "--only", "cpu_portable_dequantize", "reference_dequantize"]) == 1
    assert re.search(r"FAIL +cpu_portable_dequantize .*\n.* fails on dequantize.cpp", capsys.readouterr().out)


def test_a_machine_without_a_compiler():
    arguments = ["check", "--device", "cpu", "--only", "cpu_portable_decode", "reference_dequantize"]
    out = run_python(f"from float8.cli import main; main({arguments})", CXX="no-such-compiler")
    assert re.search("skip +cpu_portable_decode +needs a C", out)
    assert out.endswith("SUMMARY: 1 kernels, 1 pass, 0 fail; 0 controls, 0 caught, 0 missed")
