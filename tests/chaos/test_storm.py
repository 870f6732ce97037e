from tests.chaos.storm import survive
from tests.support.etcd import EtcdCluster


def test_the_pytorch_example_survives_a_short_storm(lab):
    with EtcdCluster(lab.folder, size=3) as etcd:
        survive(lab, etcd, faults=3, seed=4, log=print)
