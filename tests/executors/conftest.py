import pytest

from tests.executors.slurm.cluster import Cluster


@pytest.fixture
def slurm(harness, tmp_path_factory, request):
    """The `harness` fixture's commands then run beside it."""
    cluster = Cluster(tmp_path_factory.mktemp("slurm"), **getattr(request, "param", {}))
    harness.prefix = cluster.prefix
    harness.environment |= cluster.variables
    del harness.environment["HARNESS_SLOTS"]
    yield cluster
    cluster.close()
