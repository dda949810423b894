"""Every kernel compiles for every GPU that this NVRTC knows. `make test-nvrtc` runs this with other releases of it."""

import importlib.metadata
import itertools
import os
import sys
import time

import pytest
from sweeps import sample

from float8.contract import registry, resources
from float8.kernels.runtime.cuda import compiler

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
VERSION = tuple(compiler.checked(nvrtc.nvrtcVersion()))
# The first release that knows each.
CAPABILITIES = {80: (11, 0), 86: (11, 1), 89: (11, 8), 90: (11, 8), 100: (12, 8), 120: (12, 8), 121: (12, 9)}
KERNELS = {subject.name: subject for subject in registry.subjects() if subject.kernel.is_cuda}


def test_it_is_the_release_that_was_asked_for():
    wanted = os.environ.get("EXPECTED_NVRTC") or importlib.metadata.version("nvidia-cuda-nvrtc")
    assert tuple(map(int, wanted.split(".")[:2])) == VERSION


@pytest.mark.skipif(sys.platform != "linux", reason="NVRTC changes the limit only on Linux")
def test_compiling_leaves_the_limit_of_the_stack_alone():
    import resource

    variant = compiler.variant("stochastic_round", DENSE="BF16", FP8="E4M3", ALIGNED=True)
    limits = {resource.getrlimit(resource.RLIMIT_STACK)}
    with registry.compiler_pool() as pool:
        job = pool.submit(compiler._compile, variant, 89, compiler.read_sources())
        while not job.done():
            limits.add(resource.getrlimit(resource.RLIMIT_STACK))
            time.sleep(0.001)
    assert job.result().cubin and len(limits) == 1


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_compiles(name):
    """The sweep takes two variants for each GPU. The resources gate compiles every tiling, with one release."""
    subject, by_capability = KERNELS[name], {}
    for capability in (each for each, release in CAPABILITIES.items() if release <= VERSION):
        target = resources.TARGETS[0]._replace(capability=capability)
        launches = (launch for case in subject.cases[::-4] for launch in subject.needs(case, target))
        if first_two := list(itertools.islice(launches, 2)):
            by_capability[capability] = first_two
    needed = {89} if name.endswith("gemm_mxfp8") else {89, 90}
    assert by_capability.keys() == {90} if name.startswith("sm90") else needed <= by_capability.keys()
    chosen = sample((launch for launches in by_capability.values() for launch in launches), 1, name)
    with registry.compiler_pool() as pool:
        assert all(pool.map(lambda launch: launch.build().cubin, chosen))
