import psutil
import pytest

from elaunch.store import HashStore
from elaunch.transport import (
    Mesh,
)
from tests.transport.meshes import KEY, ROUTES


@pytest.fixture
def make():
    store, meshes = HashStore(), []

    def make(rank, route="shared", key=KEY, store=store, **kwargs):
        kwargs.setdefault("options", ROUTES[route])
        meshes.append(Mesh(store, rank, 3, key=key, channels=2, **kwargs))
        return meshes[-1]

    make.store = store
    yield make
    for mesh in meshes:
        mesh.close()


@pytest.fixture
def rings():
    """Lists the rings that this process has mapped since the test began."""

    def mapped():
        return {mapping.path for mapping in psutil.Process().memory_maps() if "elaunch-ring" in mapping.path}

    before = mapped()
    return lambda: mapped() - before
