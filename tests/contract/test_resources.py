"""Compiles the CUDA kernels for every target, and the controls' patches. None of it needs a GPU."""

import importlib.metadata
import re
import subprocess
from struct import calcsize

import pytest

from float8.compile.inductor import MOST_SIBLINGS
from float8.contract import registry, resources, sanitize
from float8.contract.building import builds, compiler_pool
from float8.contract.case import GATES, ROW
from float8.contract.controls import CONTROLS, Patch
from float8.contract.launchers import planned_launches
from float8.kernels.casts.cuda import quantize
from float8.kernels.gemm.contract import products
from float8.kernels.gemm.cuda import decode, sm90_gemm
from float8.kernels.kernel import Layout
from float8.kernels.runtime.cuda import compiler

KERNELS = {kernel.name: kernel for kernel in registry.subjects() if kernel.is_cuda}
HOPPER = next(target for target in resources.TARGETS if target.capability == 90)


def is_forced(case):
    return getattr(case, "tiling", None) is not None


@pytest.mark.parametrize("target", resources.TARGETS, ids=lambda target: f"sm{target.capability}")
@pytest.mark.parametrize("name", KERNELS)
def test_resources(name, target):
    kernel = next(kernel for kernel in registry.subjects(every_tiling=True) if kernel.name == name)
    first_of_each_tiling = {
        (case.tiling, case.block, case.layout): case for case in kernel.cases[::-1] if is_forced(case)
    }
    cases = [*first_of_each_tiling.values(), *(case for case in kernel.cases if not is_forced(case))]
    launches = planned_launches(kernel.kernel, cases, target)
    oldest = 89 if getattr(kernel.kernel, "multiplies_fp8", False) else 80
    assert bool(launches) == (target == HOPPER if name.startswith("sm90") else target.capability >= oldest)
    assert_no_faults(launches, target, getattr(kernel.kernel, "instruction", ""))


def assert_no_faults(launches, target, instruction):
    with compiler_pool() as pool:
        found = pool.map(
            lambda launch: [f"{launch.variant} {fault}" for fault in resources.faults(launch, target, instruction)],
            launches,
        )
    faults = [fault for faults in found for fault in faults]
    assert not faults, "\n".join(faults)


def decode_launches_with_all_of_x(target, **macros):
    cases = [
        products.edge_cases(decode.KERNEL, tiling, layout)[1]
        for tiling in decode.TILINGS
        for layout in decode.KERNEL.layouts
    ]
    for launch in planned_launches(decode.KERNEL, cases, target):
        changed = dict(launch.variant.macros) | {macro: str(value) for macro, value in macros.items()}
        yield launch._replace(variant=launch.variant._replace(macros=tuple(changed.items())))


@pytest.mark.parametrize("target", resources.TARGETS, ids=lambda target: f"sm{target.capability}")
def test_resources_of_products_that_share_a_launch(target):
    assert_no_faults(decode_launches_with_all_of_x(target, PRODUCTS=MOST_SIBLINGS), target, decode.KERNEL.instruction)


def test_ptxas_gives_the_streaming_copies_a_legal_descriptor(tmp_path):
    """A descriptor is a pair of registers, so it starts at an even one. ptx.cuh says what else ptxas may emit."""
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    disassembler = next(file.locate() for file in files if file.stem == "nvdisasm")

    def is_legal(launch, *patch):
        edited = Patch("ptx.cuh", *patch).files() if patch else {}
        path = tmp_path / f"{id(launch)}.cubin"
        path.write_bytes(compiler.compiled(launch.variant._replace(edited_files=tuple(edited.items())), 90).cubin)
        code = subprocess.run([disassembler, path], capture_output=True, text=True, check=True).stdout
        return {int(register) % 2 for register in re.findall(r"LDGSTS.*desc\[UR(\d+)", code)} == {0}

    launches = list(decode_launches_with_all_of_x(HOPPER))
    with compiler_pool() as pool:
        assert all(pool.map(is_legal, launches))
    assert not all(is_legal(launch, "min(target, 1u << 24)", "target") for launch in launches)


def decode_launch(*patch):
    case = products.edge_cases(decode.KERNEL, decode.TILINGS[-1], Layout(ROW))[1]
    (launch,) = planned_launches(decode.KERNEL, [case], HOPPER)
    files = Patch("decode.cu", *patch).files() if patch else {}
    return launch._replace(variant=launch.variant._replace(edited_files=tuple(files.items())))


@pytest.mark.parametrize(
    ("launch", "fault"),
    [
        (lambda: decode_launch("(THREADS, RESIDENT)", "(THREADS, 2048 / THREADS)"), "spills"),
        (lambda: decode_launch("product.add(stage);", ""), "lacks its matrix instruction"),
        (lambda: decode_launch()._replace(threads=1024), "do not fit a multiprocessor"),
        (lambda: decode_launch()._replace(threads=32), "is launched with 32 threads"),
        (lambda: decode_launch()._replace(shared_bytes=2**18), "bytes of shared memory"),
    ],
)
def test_the_gate_can_fail(launch, fault):
    assert fault in "\n".join(resources.faults(launch(), HOPPER, decode.KERNEL.instruction))


@pytest.mark.parametrize(
    "control",
    [control for control in CONTROLS if control.kernel in KERNELS],
    ids=lambda control: f"{control.kernel}: {control.bug}",
)
def test_every_patch_applies_compiles_and_changes_the_code(control):
    *_, build = builds(KERNELS[control.kernel], control, HOPPER)
    variant, capability = build.args
    assert build().cubin != compiler.compiled(variant._replace(edited_files=()), capability).cubin


def test_planning_leaves_the_real_launchers_alone():
    before = quantize.plan.cache_info()
    assert planned_launches(sm90_gemm.KERNEL, products.COMMON, HOPPER)
    assert planned_launches(quantize.KERNEL, KERNELS["cuda_quantize"].cases, HOPPER)
    assert quantize.plan.cache_info() == before


@pytest.mark.parametrize("name", [name for name in KERNELS if name.endswith(("gemm", "decode"))])
def test_hopper_accepts_every_forced_tiling(name):
    forced = [case for case in KERNELS[name].cases if case.tiling and (case.m <= 128 or "grouped" in name)]
    refused = [case for case in forced if not planned_launches(KERNELS[name].kernel, [case], HOPPER)]
    accepted = [case for case in forced if case not in refused]
    assert "grouped" in name or not refused
    assert {case.tiling for case in refused} <= {case.tiling for case in accepted}
    assert {case.block for case in refused} <= {case.block for case in accepted}


@pytest.mark.parametrize("target", resources.TARGETS, ids=lambda target: f"sm{target.capability}")
def test_each_kernel_that_a_target_runs_has_cases_at_every_gate(target):
    for kernel in KERNELS.values():
        by_gate = ([case for case in kernel.cases if case.gate == gate] for gate in GATES)
        assert len({bool(planned_launches(kernel.kernel, cases, target)) for cases in by_gate if cases}) == 1


@pytest.mark.parametrize("name", KERNELS)
def test_the_compiler_lays_out_the_arguments_as_the_launcher_does(name):
    variant = next(iter(planned_launches(KERNELS[name].kernel, KERNELS[name].cases, HOPPER))).variant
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
        compiles(checks.replace("!= 8)", "!= 4)"))


def test_the_sanitizer_meets_every_kernel_and_kind_of_tiling():
    chosen = {kernel.name: kernel.cases for kernel in sanitize.chosen_subjects(HOPPER)}
    assert chosen.keys() == KERNELS.keys() and all(chosen.values())
    tilings = [case.tiling for case in chosen["sm90_gemm"] if case.tiling]
    assert {tiling.shares for tiling in tilings} == {tiling.shares for tiling in sm90_gemm.TILINGS}
    assert any(tiling.splits > 1 for tiling in tilings)
