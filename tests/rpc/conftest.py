import pytest

from tests.rpc.world import World


@pytest.fixture(scope="package")
def processes():
    world = World()
    yield world
    world.close()


@pytest.fixture
def world(processes, request):
    """Four processes in which RPC has not been started. They are replaced only after a kill or a failure."""
    failures = request.session.testsfailed
    yield processes
    processes.reset(processes.ranks if request.session.testsfailed > failures else ())
