import signal

import pytest
from hypothesis import settings

from tests.support.agents import Lab, embedded_flags, etcd_flags
from tests.support.ctl import Ctl
from tests.support.etcd import EtcdCluster

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# A background job or nohup ignores these. Agents would inherit that, and rightly keep ignoring them.
for signum in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(signum) == signal.SIG_IGN:
        signal.signal(signum, signal.default_int_handler if signum == signal.SIGINT else signal.SIG_DFL)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leave a slow mark that has words only on the cases whose id has one of them."""
    for item in items:
        case = item.name.partition("[")[2]
        item.own_markers = [
            mark
            for mark in item.own_markers
            if mark.name != "slow" or not mark.args or any(word in case for word in mark.args)
        ]


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    """One shared server. Tests that disturb etcd start their own."""
    with EtcdCluster(tmp_path_factory.mktemp("etcd")) as cluster:
        yield cluster


@pytest.fixture
def lab(tmp_path):
    """Fails the test when agents that have ended left a process behind."""
    lab = Lab(tmp_path)
    try:
        yield lab
        for agent in lab.agents:
            print(agent)  # shown when the test fails
        if all(agent.process.poll() is not None for agent in lab.agents):
            lab.wait_empty()
    finally:
        lab.close()


@pytest.fixture
def ctl(lab):
    return Ctl(lab)


@pytest.fixture(params=["etcd", "embedded"])
def rendezvous(request):
    """The flags of a fresh job, on each coordinator."""
    return etcd_flags(request.getfixturevalue("etcd")) if request.param == "etcd" else embedded_flags()
