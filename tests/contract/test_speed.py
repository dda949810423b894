"""`float8 check --speed`, and the refit of a card from its table. Times are made up wherever they are judged."""

import ast
import dataclasses
import importlib
import re
import sys
import types
from pathlib import Path

import pytest
import torch

from float8 import reference
from float8.cli import main
from float8.contract import registry, report, survey, timing
from float8.kernels.casts.problems import Quantize
from float8.kernels.gemm import MATMUL
from float8.kernels.gemm.contract import speeds
from float8.kernels.kernel import torch_kernel
from float8.kernels.registry import OPERATIONS, Operation
from float8.kernels.runtime.device import Device, Rates, describe
from float8.kernels.specs import TensorSpec, specs_of

RTX_5090 = Device(torch.device("cuda", 0), 120, 170, 2407, 1.79e6, is_geforce=True)


@pytest.fixture
def small_cases(monkeypatch):
    monkeypatch.setattr(speeds, "SHAPES", [(256, 256)])
    monkeypatch.setattr(speeds, "_EXPERTS", (4, 64, 64))
    monkeypatch.setattr(survey, "ROTATED_BYTES", 2**17)


def test_the_tables(monkeypatch, capsys, device, small_cases):
    monkeypatch.setattr("float8.cli.speed.SIZE", 256)
    monkeypatch.setattr(registry, "OPERATIONS", OPERATIONS if device == "cuda" else [MATMUL])
    assert main(["check", "--speed", "--device", device]) == 0
    out = capsys.readouterr().out
    assert f"torch {torch.__version__}" in out and "| Rows | bf16, us | default | block | weights only |" in out
    for line in (
        r"\| 1 \| [\d.]+ (\| [\d.]+x \w+_decode ){3}\|",
        r"\| 1 x 1024 (\| [\d.]+ \([\d.]+\) ){3}\|",
        r"\| matmul \| 1 x 256 x 256, rows, auto \|  \| [\d.]+ \| \w+_decode\S* [\d.]+(, \S+ [\d.]+)+ \|",
        "Our choice was .*",
    ):
        assert re.search(f"^{line}$", out, re.MULTILINE), line
    if device == "cuda":
        card, results = report.read(out)
        assert len(results) == len(registry.speed_cases(card))


def test_a_new_operation_joins_with_one_function_and_its_loss_is_pointed_out(monkeypatch):
    def speed_cases(operation, device):
        x = TensorSpec((), (), torch.float32, device).new(4, 8)
        yield survey.SpeedCase("tiny", Quantize(x, (1, 0), torch.float8_e4m3fn), dense=lambda call: call.x.half())

    def made_up(function, calls, device, times=iter([30.0, 20.0, 5.0])):  # noqa: B008
        function(calls[0])
        return next(times)

    monkeypatch.setitem(sys.modules, "new_contract", types.SimpleNamespace(speed_cases=speed_cases))
    monkeypatch.setattr(timing, "microseconds", made_up)
    kernels = [torch_kernel(name, reference.quantize) for name in ("first", "second", "reference_new")]
    new = Operation("new", [*kernels[:2], torch_kernel("unable", None, lambda p: "no"), kernels[2]], "new_contract")
    try:
        (case,) = (case for operation, case in registry.speed_cases(describe(torch.device("cpu"))) if operation is new)
    finally:
        OPERATIONS.remove(new)
    result = survey.measure(new, case)
    assert report.row(result) == "| new | tiny | 5.00 | 1.50 | first 30.00, second 20.00 |"
    assert list(report.losses([result]))[1:] == ["- new, tiny: first takes 1.50 times as long as second"]


def test_calls_are_laid_out_as_their_specs_say(small_cases):
    on_the_cpu = RTX_5090._replace(handle=torch.device("cpu"))
    for case in speeds.speed_cases(MATMUL, on_the_cpu):
        if case.specs.x.shape[0] <= 256:
            assert all(specs_of(call, on_the_cpu) == case.specs for call in survey._calls(case, on_the_cpu.handle))


def test_labels_and_names_tell_cases_and_ways_apart():
    labels = [(operation.name, case.label) for operation, case in registry.speed_cases(RTX_5090)]
    names = [
        survey.Way(kernel, tiling).name for each in OPERATIONS for kernel in each.kernels for tiling in kernel.tilings
    ]
    assert len(set(labels)) == len(labels) and len(set(names)) == len(names)
    assert not any("|" in label for _, label in labels)


def pasted_table(true_rates):
    """Returns what a user would paste, if the card differed from the model only in its rates."""
    lines = ["Hello, this is my card.", *report.heading(RTX_5090)]
    for case in speeds.speed_cases(MATMUL, RTX_5090):
        problem = MATMUL.describe(case.specs)
        truly = dataclasses.replace(problem, device=RTX_5090._replace(fitted_rates=true_rates))
        times = {way: (way.tiling or way.kernel).microseconds(truly) for way in survey.ways(MATMUL, problem)}
        lines.append("> " + report.row(survey.Result(MATMUL, case, times)))
    return "\r\n".join(lines)


def test_a_pasted_table_is_enough_to_refit_a_card(monkeypatch, capsys):
    pytest.importorskip("scipy")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    script, true_rates = importlib.import_module("costs"), Rates(300, 700, 200, 900, 400)
    device, timed = script.read(pasted_table(true_rates))
    assert device == RTX_5090
    script.fit(device, timed)
    rates, costs = (
        [keyword.value.value for keyword in ast.parse(line, mode="eval").body.keywords]
        for line in capsys.readouterr().out.splitlines()
    )
    assert rates == pytest.approx(true_rates, rel=0.02) and costs == pytest.approx(script.costs.COSTS, rel=0.1)
    script.judge(device, timed)
    assert "| any kernel of matmul | 1." in capsys.readouterr().out


@pytest.mark.parametrize(("text", "message"), [("", "lacks the line"), ("\n".join(report.heading(RTX_5090)), "no row")])
def test_a_text_without_the_table_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        report.read(text)
