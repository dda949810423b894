"""A newer GPU checks the code and the routes of older cards."""

from unittest import mock

import pytest
import torch
from sweeps import sample

from float8.cli import main
from float8.contract import cards, registry, runner
from float8.kernels.registry import Operation, cached_plan
from float8.kernels.runtime.cuda import compiler, launch
from float8.kernels.runtime.device import Device, describe

HOPPER = Device(torch.device("cuda", 0), 90, 132)
RTX_3090 = cards.played_by(HOPPER, cards.CARDS["sm86"])
SUBJECTS = {subject.name: subject for subject in registry.subjects()}
VARIANT = compiler.variant("stochastic_round", DENSE="BF16", FP8="E4M3", ALIGNED=True)


@pytest.fixture
def driver(monkeypatch):
    """The driver's calls succeed, and are recorded."""
    real, calls = pytest.importorskip("cuda.bindings.driver"), mock.Mock()
    names = "cuDeviceGet cuCtxGetDevice cuLibraryLoadData cuLibraryGetKernel cuKernelSetAttribute cuLaunchKernelEx"
    for name in names.split():
        getattr(calls, name).return_value = 0, 0
        monkeypatch.setattr(real, name, getattr(calls, name))
    monkeypatch.setattr(launch, "_in_primary_context", mock.MagicMock())
    monkeypatch.setattr(launch, "_load", launch._load.__wrapped__)
    monkeypatch.setattr(launch, "current_raw_stream", lambda index: 0)
    return calls


def test_the_driver_gets_the_cards_ptx_and_no_leave_to_start_it_early(driver):
    def loaded_and_attributes(device):
        launch.Launch(VARIANT, device, 1, 128)(b"")
        return driver.cuLibraryLoadData.call_args.args[0], driver.cuLaunchKernelEx.call_args.args[0].numAttrs

    ptx, attributes = loaded_and_attributes(RTX_3090)
    assert b".target sm_86\n" in ptx and ptx.endswith(b"\0") and b"griddepcontrol" not in ptx and attributes == 0
    cubin, attributes = loaded_and_attributes(HOPPER)
    assert cubin.startswith(b"\x7fELF") and attributes == 1


def test_a_launch_gets_no_more_shared_memory_than_the_card_has(driver):
    launch.Launch(VARIANT, RTX_3090, 1, 128, 99 * 1024)
    with pytest.raises(RuntimeError, match="needs 101377 bytes of shared memory, and sm86 has 101376"):
        launch.Launch(VARIANT, RTX_3090, 1, 128, 99 * 1024 + 1)


@pytest.mark.parametrize("name", ["reference_grouped", "reference_activate_quantize", "reference_mixture"])
def test_whatever_a_kernel_plans_or_calls_is_planned_for_the_card(name, monkeypatch):
    def choose(operation, problem, original=Operation.choose):
        planned.append(operation.device(problem))
        return original(operation, problem)

    planned, cpu, subject = [], describe(torch.device("cpu")), SUBJECTS[name]
    subject = subject._replace(cases=subject.cases[:1])
    monkeypatch.setenv("FLOAT8_DISABLED_KERNELS", "*")
    monkeypatch.setattr(Operation, "choose", choose)
    for device in RTX_3090._replace(handle=cpu.handle), cpu:
        planned.clear(), cached_plan.cache_clear()
        assert runner.check_kernel(subject, device).verdict == "pass"
        assert {(each.capability, each.runs_ptx) for each in planned} == {(device.capability, device.runs_ptx)}
    cached_plan.cache_clear()


@pytest.mark.parametrize("name", cards.CARDS)
def test_a_card_gets_its_own_tilings_and_code(name):
    device, subject = cards.played_by(HOPPER, cards.CARDS[name]), SUBJECTS["cuda_decode"]
    launches = [each for case in subject.cases[:12] for each in subject.needs(case, device)]
    assert {f"sm{each.capability}" for each in launches} == {name}
    assert max(each.shared_bytes for each in launches) <= (163 if name == "sm80" else 99) * 1024
    assert not SUBJECTS["sm90_gemm"].needs(SUBJECTS["sm90_gemm"].cases[0], device)


def test_a_planted_bug_lies_in_code_that_the_card_compiles():
    """Before sm89 there is no cast from fp8, so the weight is widened by other code."""
    own = [each for each in registry.controls() if each.kernel == "cuda_mma_mixed_gemm" and "NaN" in each.bug.name]
    for device in sample([cards.played_by(HOPPER, card) for card in cards.CARDS.values()], 1):
        (control,) = (each for each in own if runner.applies(each, device))
        (patched,) = control.needs(SUBJECTS[control.kernel], device)
        assert (
            patched.build().ptx != compiler.compiled(patched.variant._replace(edited_files=()), device.capability).ptx
        )


@pytest.mark.parametrize(
    ("gpu", "name", "message"),
    [
        (RTX_3090, "sm89", "needs an NVIDIA GPU at least as new, and cuda:0 is sm86"),
        (HOPPER._replace(capability=120), "sm80", "163 KB of shared memory on sm80, and 99 on cuda:0"),
    ],
)
def test_a_gpu_cannot_play_a_card_that_can_do_more(gpu, name, message):
    with pytest.raises(ValueError, match=message):
        cards.played_by(gpu, cards.CARDS[name])


def test_a_cpu_plays_no_card(capsys):
    assert main(["check", "--device", "cpu", "--as", "sm86"]) == 1
    assert "needs an NVIDIA GPU at least as new, and cpu is none" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("name", cards.CARDS)
def test_the_command(name, capsys):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("needs a GPU that can play every card")
    assert main(["check", "--as", name, "--only", "cuda_decode", "dequantize_matmul", "sm90_mixed_gemm"]) == 0
    out = capsys.readouterr().out
    assert f"PTX for {name}" in out and f"needs sm90, and this GPU is {name}" in out and "2 pass, 0 fail" in out
