import pytest

from tests.store.stores import KINDS, open_store


@pytest.fixture(params=[*KINDS, "file", "encrypted"])
def store(request):
    with open_store(request) as store:
        yield store
