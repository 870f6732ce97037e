"""Arrays larger than a link's window, on each kind of link."""

import numpy as np
import pytest

from elaunch.collectives import Group
from elaunch.errors import ConfigError
from elaunch.store import HashStore
from tests.collectives.groups import on_each, open_groups
from tests.store.stores import KINDS, open_store


def refuse_shared_memory(*_):
    raise OSError("no shared memory here")


@pytest.mark.slow
@pytest.mark.parametrize("link", ["shared memory", "no shared memory", "tcp", "encrypted tcp"])
def test_large_arrays(link, monkeypatch):
    monkeypatch.setenv("ELAUNCH_LINK_TCP_ONLY", str("tcp" in link))
    monkeypatch.setenv("ELAUNCH_LINK_ENCRYPT", str("encrypted" in link))
    if link == "no shared memory":
        monkeypatch.setattr("elaunch.linux.memfd_create", refuse_shared_memory)
    ramp = np.arange((2**19 if "encrypted" in link else 5 * 2**20) + 1, dtype=np.int32)

    def work(group):
        own, out = ramp + group.rank, np.empty_like(ramp)
        provided = group.provide("ramp", own)
        received = group.receive((group.rank + 1) % 3, "ramp", out)
        assert np.array_equal(group.all_gather(own)[2], ramp + 2)
        assert np.array_equal(group.reduce_scatter(own, "max"), np.array_split(ramp + 2, 3)[group.rank])
        assert np.array_equal(received.result(), ramp + (group.rank + 1) % 3)
        provided.result()
        assert np.array_equal(group.broadcast(out, 1), ramp + 2)
        assert np.array_equal(group.all_reduce(own), 3 * ramp + 3)

    with open_groups(3) as groups:
        on_each(groups, work)


@pytest.mark.parametrize("kind", [*KINDS, "torch"])
def test_any_store_introduces_the_ranks(kind, request):
    request.param = kind
    with open_store(request) as store, open_groups(2, store) as groups:
        assert on_each(groups, lambda group: group.all_reduce(np.array(1))) == [2, 2]


def test_a_group_works_without_a_secret_but_not_with_two():
    store = HashStore()
    with Group(store, 0, 2, key=None) as first, Group(store, 1, 2, key=None) as second:
        assert on_each([first, second], lambda group: group.all_reduce(np.array(1))) == [2, 2]
    with Group(store, 0, 2, key=b"one") as first, Group(store, 1, 2, key=b"another"):
        with pytest.raises(ConfigError, match="another secret"):
            first.receive(1, "key", np.zeros(1)).result()
        with pytest.raises(ConfigError, match="another secret"):
            first.barrier()
