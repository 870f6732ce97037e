import pytest
from hypothesis import settings

from tests.support.etcd import EtcdCluster

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    """One shared server. Tests that disturb etcd start their own."""
    with EtcdCluster(tmp_path_factory.mktemp("etcd")) as cluster:
        yield cluster
