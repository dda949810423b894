"""Compiles the CUDA kernels for every target, and the controls' patches. None of it needs a GPU."""

import importlib.metadata
import re
import subprocess
from struct import calcsize

import pytest
from sweeps import sample

from float8.compile.inductor import MOST_SIBLINGS
from float8.contract import registry, resources, runner, sanitize
from float8.contract.case import GATES, ROW
from float8.contract.controls import Patch
from float8.kernels.gemm.contract import products
from float8.kernels.gemm.cuda import decode, sm90_gemm
from float8.kernels.gemm.kernel import ScaleLayout
from float8.kernels.registry import cached_plan
from float8.kernels.runtime.cuda import compiler

SUBJECTS = {subject.name: subject for subject in registry.subjects() if subject.kernel.is_cuda}
WITH_EVERY_TILING = {subject.name: subject for subject in registry.subjects(every_tiling=True)}
CONTROLS = [control for control in registry.controls() if control.kernel in SUBJECTS]
HOPPER = next(target for target in resources.TARGETS if target.capability == 90)
each_target = pytest.mark.parametrize("target", resources.TARGETS, ids=lambda target: f"sm{target.capability}")


def own_launches(subject, case, target):
    """A product that quantizes x also needs that other operation's kernel."""
    launches = subject.needs(case, target)
    return launches[:1] if subject.kernel.instruction else launches


def first_launches(subject, cases, target):
    return next(filter(None, (own_launches(subject, case, target) for case in cases)), [])


def assert_no_faults(launches, target, instruction):
    def faults(launch):
        return [f"{launch.variant} {fault}" for fault in resources.faults(launch, target, instruction)]

    with registry.compiler_pool() as pool:
        found = [fault for each in pool.map(faults, dict.fromkeys(launches)) for fault in each]
    assert not found, "\n".join(found)


def admits(name, target):
    if name.endswith("gemm_mxfp8"):  # Other GPUs emulate its instruction.
        return target.capability in (89, 120)
    oldest = 89 if SUBJECTS[name].kernel.arithmetic.fp8_run else 80
    return target == HOPPER if name.startswith("sm90") else target.capability >= oldest


@pytest.mark.parametrize("name", SUBJECTS)
def test_resources(name):
    subject = WITH_EVERY_TILING[name]
    first_of_each_tiling = {(case.tiling, case.block, case.layout): case for case in subject.cases[::-1] if case.tiling}
    cases = [*first_of_each_tiling.values(), *(case for case in subject.cases if not case.tiling)]
    targets = sample([target for target in resources.TARGETS if admits(name, target)], 2, name)
    for target in targets:
        launches = [
            each
            for case in sample(cases, 2 // len(targets), str(target[1]))
            for each in own_launches(subject, case, target)
        ]
        launches = launches or first_launches(subject, cases, target)
        assert launches
        assert_no_faults(launches, target, subject.kernel.instruction)


@each_target
def test_a_target_runs_just_the_kernels_that_admit_it_and_at_every_gate(target):
    for name, subject in SUBJECTS.items():
        by_gate = ([case for case in subject.cases[::-1] if case.gate == gate] for gate in GATES)
        if admits(name, target):
            assert all(first_launches(subject, cases, target) for cases in by_gate if cases), name
        else:
            assert not first_launches(subject, sample(subject.cases, 5), target), name


def decode_launches_with_all_of_x(target, count, **macros):
    forced = [(tiling, layout) for tiling in decode.TILINGS for layout in decode.KERNEL.layouts]
    for tiling, layout in sample(forced, count, str(target.capability)):
        for launch in SUBJECTS["cuda_decode"].needs(products.edge_cases(decode.KERNEL, tiling, layout)[1], target):
            changed = dict(launch.variant.macros) | {macro: str(value) for macro, value in macros.items()}
            yield launch._replace(variant=launch.variant._replace(macros=tuple(changed.items())))


@each_target
def test_resources_of_products_that_share_a_launch(target):
    launches = decode_launches_with_all_of_x(target, 1, PRODUCTS=MOST_SIBLINGS)
    assert_no_faults(launches, target, decode.KERNEL.instruction)


def edited(launch, *patch):
    return launch._replace(variant=launch.variant._replace(edited_files=Patch(*patch).files()))


def test_ptxas_gives_the_streaming_copies_a_legal_descriptor(tmp_path):
    """A descriptor is a pair of registers, so it starts at an even one. ptx.cuh says what else ptxas may emit."""
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    disassembler = next(file.locate() for file in files if file.stem == "nvdisasm")

    def is_legal(launch):
        (path := tmp_path / f"{id(launch)}.cubin").write_bytes(launch.build().cubin)
        code = subprocess.run([disassembler, path], capture_output=True, text=True, check=True).stdout
        return {int(register) % 2 for register in re.findall(r"LDGSTS.*desc\[UR(\d+)", code)} == {0}

    with registry.compiler_pool() as pool:
        assert all(pool.map(is_legal, decode_launches_with_all_of_x(HOPPER, 2)))
    case = products.edge_cases(decode.KERNEL, decode.Tiling(1, 1, 1, 4, resident=7), ScaleLayout((1, 32)))[1]
    (known_to_need_it,) = SUBJECTS["cuda_decode"].needs(case, HOPPER)
    assert is_legal(known_to_need_it)
    assert not is_legal(edited(known_to_need_it, "ptx.cuh", "min(target, 1u << 24)", "target"))


def decode_launch():
    case = products.edge_cases(decode.KERNEL, decode.TILINGS[-1], ScaleLayout(ROW))[1]
    (launch,) = SUBJECTS["cuda_decode"].needs(case, HOPPER)
    return launch


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda launch: edited(launch, "decode.cu", "(THREADS, RESIDENT)", "(THREADS, 2048 / THREADS)"), "spills"),
        (lambda launch: edited(launch, "decode.cu", "product.add(stage);", ""), "lacks its matrix instruction"),
        (lambda launch: launch._replace(threads=1024), "do not fit a multiprocessor"),
        (lambda launch: launch._replace(threads=32), "is launched with 32 threads"),
        (lambda launch: launch._replace(shared_bytes=2**18), "bytes of shared memory"),
    ],
)
def test_the_gate_can_fail(change, fault):
    assert fault in "\n".join(resources.faults(change(decode_launch()), HOPPER, decode.KERNEL.instruction))


def target_for(name, control=None):
    """Returns the Hopper, unless it lacks the kernel or the control's bug."""
    able = (target for target in (HOPPER, *resources.TARGETS[::-1]) if admits(name, target))
    return next(target for target in able if control is None or runner.applies(control, target))


def test_every_patch_applies_and_has_a_case():
    for control in CONTROLS:
        target = target_for(control.kernel, control)
        assert control.needs(SUBJECTS[control.kernel], target), (control.kernel, control.bug.name)


@pytest.mark.parametrize("control", sample(CONTROLS, 3), ids=lambda control: f"{control.kernel}: {control.bug.name}")
def test_a_patch_compiles_and_changes_the_code(control):
    def changes(launch):
        return launch.build().cubin != launch._replace(variant=launch.variant._replace(edited_files=())).build().cubin

    assert any(map(changes, control.needs(SUBJECTS[control.kernel], target_for(control.kernel, control))))


def test_a_dry_run_leaves_the_cache_of_plans_alone():
    before, case = cached_plan.cache_info(), products.ProductCase(33, 48, 400, ROW, "dynamic")
    assert [launch.variant.name for launch in SUBJECTS["sm90_gemm"].needs(case, HOPPER)] == ["sm90_gemm", "quantize"]
    assert cached_plan.cache_info() == before


@pytest.mark.parametrize("name", [name for name in SUBJECTS if name.endswith(("gemm", "decode"))])
def test_hopper_accepts_every_forced_tiling(name):
    forced = [case for case in SUBJECTS[name].cases if case.tiling and (case.m <= 128 or "grouped" in name)]
    for case in sample(forced, 6):
        if not SUBJECTS[name].needs(case, HOPPER):
            assert "grouped" in name
            assert first_launches(SUBJECTS[name], (each for each in forced if each.tiling == case.tiling), HOPPER)
            assert first_launches(SUBJECTS[name], (each for each in forced if each.block == case.block), HOPPER)


@pytest.mark.parametrize("name", sample(SUBJECTS, 3))
def test_the_compiler_lays_out_the_arguments_as_the_launcher_does(name):
    launches = first_launches(SUBJECTS[name], SUBJECTS[name].cases, target_for(name))
    variant = next((each for each in launches if each.variant.name == name), launches[0]).variant
    file = f"{variant.name}.cu"
    checks = ""
    for struct in {"decode": ["Product"], "grow_scales": ["Arguments", "Adapter"]}.get(variant.name, ["Arguments"]):
        layout = compiler.struct_of(file, struct)
        for field, offset in layout.offsets.items():
            checks += f'{{ {struct} s; if ((char*)&s.{field} - (char*)&s != {offset}) asm("wrong_offset;"); }}\n'
        if (variant.name, struct) != ("grow_scales", "Arguments"):  # which ends in an array
            checks += f"static_assert(sizeof({struct}) == {calcsize(layout.format)});\n"

    def compiles(checks):
        source = compiler.read_sources()[file] + f"__global__ void check() {{\n{checks}}}"
        return compiler.compiled(variant._replace(edited_files=((file, source),)), 90)

    assert compiles(checks).cubin
    with pytest.raises(RuntimeError, match="wrong_offset"):
        compiles(checks.replace("!= 0)", "!= 4)"))


def test_the_sanitizer_meets_every_kernel_and_kind_of_tiling():
    names = {"sm90_gemm", *sample((name for name in SUBJECTS if admits(name, HOPPER)), 2)}
    chosen = {subject.name: subject.cases for subject in sanitize.chosen_subjects(HOPPER, names)}
    assert chosen.keys() == names and all(chosen.values())
    tilings = [case.tiling for case in chosen["sm90_gemm"] if case.tiling]
    assert {tiling.shares_x for tiling in tilings} == {tiling.shares_x for tiling in sm90_gemm.TILINGS}
    assert any(tiling.splits > 1 for tiling in tilings)
