import pytest

import float8
from float8.generation import cuda_graphs, refusals


def run_once(function, device):
    function()
    return function


@pytest.fixture(autouse=True)
def fast_way_without_a_gpu(request, monkeypatch):
    """On a CPU each step runs anew, where a GPU would replay it. All else is the same."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(refusals, "DEVICE_TYPE", "cpu")
        monkeypatch.setattr(cuda_graphs, "record", run_once)
        monkeypatch.setattr(cuda_graphs, "fetch_later", lambda tensor: lambda: tensor)
    yield
    float8.generate.cache_clear()
