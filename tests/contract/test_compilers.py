"""Every kernel compiles for every GPU that this NVRTC knows. `make test-nvrtc` runs this with other releases of it."""

import importlib.metadata
import os

import pytest

from float8.contract import registry, resources
from float8.contract.building import compiler_pool
from float8.contract.launchers import planned_launches
from float8.kernels.runtime.cuda import compiler

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
VERSION = tuple(compiler.checked(nvrtc.nvrtcVersion()))
# The first release that knows each.
CAPABILITIES = {80: (11, 0), 86: (11, 1), 89: (11, 8), 90: (11, 8), 100: (12, 8), 120: (12, 8), 121: (12, 9)}
KERNELS = {subject.name: subject for subject in registry.subjects() if subject.is_cuda}


def test_it_is_the_release_that_was_asked_for():
    wanted = os.environ.get("EXPECTED_NVRTC") or importlib.metadata.version("nvidia-cuda-nvrtc")
    assert tuple(map(int, wanted.split(".")[:2])) == VERSION


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_compiles(name):
    """Two variants for each GPU. The resources gate compiles every tiling, with one release."""
    jobs = []
    for capability in (each for each, release in CAPABILITIES.items() if release <= VERSION):
        target = resources.TARGETS[0]._replace(capability=capability)
        variants = dict.fromkeys(
            each.variant for each in planned_launches(KERNELS[name].kernel, KERNELS[name].cases[::4], target)
        )
        jobs += [(variant, capability) for variant in list(variants)[:2]]
    with compiler_pool() as pool:
        assert all(pool.map(lambda job: compiler.compiled(*job).cubin, jobs))
    capabilities = {capability for _, capability in jobs}
    assert capabilities == {90} if name.startswith("sm90") else {89, 90} <= capabilities
