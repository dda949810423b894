import pytest
from ranks import Ranks


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    pools = {count: Ranks(count, tmp_path_factory) for count in (1, 2, 4)}
    pools["nccl"] = Ranks(1, tmp_path_factory, "nccl")
    yield pools
    for pool in pools.values():
        pool.stop()
