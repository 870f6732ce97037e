import pytest

from tests.chaos.storm import survive
from tests.support.etcd import EtcdCluster


@pytest.mark.optin  # each of its rounds imports torch on three nodes
def test_the_pytorch_example_survives_a_short_storm(lab):
    with EtcdCluster(lab.folder, size=3) as etcd:
        survive(lab, etcd, faults=3, seed=4, log=print)


@pytest.mark.optin
def test_the_pytorch_example_survives_a_short_storm_without_etcd(lab):
    survive(lab, None, faults=3, seed=0, log=print)
