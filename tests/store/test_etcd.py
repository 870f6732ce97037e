import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from elaunch.etcd.blocking import BlockingGateway
from elaunch.etcd.gateway import EtcdUnavailable
from elaunch.store import EtcdStore, StoreError, StoreUnavailable
from tests.support.etcd import EtcdCluster
from tests.support.waiting import free_port, wait_until


@pytest.fixture
def store(etcd):
    with EtcdStore(etcd.endpoint, f"/{uuid.uuid4()}", 60) as store:
        yield store


def test_a_write_whose_answer_is_lost_is_applied_once(store, monkeypatch):
    post, seen = BlockingGateway.post, []

    def lose_first_answer(gateway, path, body, timeout_s):
        reply = post(gateway, path, body, timeout_s)
        if "compare" in body and body not in seen:
            seen.append(body)
            raise EtcdUnavailable("the answer was lost")
        return reply

    monkeypatch.setattr(BlockingGateway, "post", lose_first_answer)
    assert store.add("n", 5) == 5
    store.append("n", "0")
    assert store.get("n") == b"50"
    assert (store.delete_key("n"), store.delete_key("n")) == (True, False)
    assert len(seen) == 4


def test_a_wait_outlasts_a_restart_of_etcd(tmp_path):
    with (
        EtcdCluster(tmp_path) as cluster,
        EtcdStore(cluster.endpoint) as store,
        ThreadPoolExecutor(1) as pool,
    ):
        store.set("before", "1")
        waiting = pool.submit(store.multi_get, ["before", "after"])
        wait_until(lambda: store._gateway._gateway._watches)
        cluster.kill()
        cluster.start()
        store.set("after", "2")
        assert waiting.result() == [b"1", b"2"]


def test_a_dead_member_is_passed_over_and_a_dead_cluster_named(etcd):
    dead = f"127.0.0.1:{free_port()}"
    with EtcdStore([dead, etcd.endpoint], f"/{uuid.uuid4()}", 0.01) as store:
        assert store.num_keys() == 0
    with EtcdStore(dead, timeout=0.1) as store, pytest.raises(StoreUnavailable, match=dead):
        store.set("key", "value")


def test_nested_prefixes_are_separate_stores(etcd):
    prefix = f"/{uuid.uuid4()}"
    with EtcdStore(etcd.endpoint, prefix) as outer, EtcdStore(etcd.endpoint, f"{prefix}/v1/values") as inner:
        inner.set("key", "value")
        assert (outer.list_keys(), inner.list_keys()) == ([], ["key"])


def test_values_up_to_the_limit_fit_in_etcds_requests(store):
    store.multi_set(["a", "b"], [bytes(2**20)] * 2)
    with pytest.raises(StoreError, match="over the limit of 1 MiB"):
        store.append("a", "x")
    assert store.multi_get(["a", "b"]) == [bytes(2**20)] * 2


def test_closing_ends_a_wait(store):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(store.get, "never")
        wait_until(lambda: store._gateway._gateway._watches)
        store.close()
        with pytest.raises(StoreUnavailable, match="closed"):
            waiting.result()
