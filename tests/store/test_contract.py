"""What every store does alike."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from elaunch.errors import ConfigError
from elaunch.store import StoreError, StoreTimeout


def test_values_come_back_as_bytes(store):
    for value, expected in [("zwölf", "zwölf".encode()), (b"\0\xff", b"\0\xff"), (bytearray(b"a"), b"a")]:
        store.set("key", value)
        assert store.get("key") == expected
    store.set("", "")
    assert store.get("") == b""
    store.set("ключ/\0 x", bytes(range(256)) * 2048)
    assert store.get("ключ/\0 x") == bytes(range(256)) * 2048
    assert sorted(store.list_keys()) == ["", "key", "ключ/\0 x"]


def test_add_keeps_decimal_text(store):
    assert [store.add("n", amount) for amount in (2, 0, -5)] == [2, 2, -3]
    assert store.get("n") == b"-3"
    store.set("n", "40")
    assert store.add("n", 2) == 42


def test_add_refuses_what_is_no_counter(store):
    store.multi_set(["text", "big"], ["abc", str(2**63 - 1)])
    with pytest.raises(StoreError, match="no integer"):
        store.add("text", 1)
    for key, amount in [("big", 1), ("new", 2**63)]:
        with pytest.raises(StoreError, match="64 bits"):
            store.add(key, amount)
    assert store.multi_get(["text", "big"]) == [b"abc", b"%d" % (2**63 - 1)]


def test_compare_set(store):
    assert store.compare_set("key", "wrong", "new") == b"wrong"
    assert not store.check(["key"])
    assert store.compare_set("key", "", "first") == b"first"
    assert store.compare_set("key", "", "second") == b"first"
    assert store.compare_set("key", "first", "") == b""
    assert store.compare_set("key", "", "third") == b"third"


def test_check_delete_and_count(store):
    assert (store.num_keys(), store.check([]), store.multi_get([])) == (0, True, [])
    store.multi_set(["a", "b", "a"], ["0", "2", "1"])
    assert store.multi_get(["b", "a", "b"]) == [b"2", b"1", b"2"]
    assert (store.num_keys(), store.check(["a", "b"]), store.check(["a", "c"])) == (2, True, False)
    assert (store.delete_key("a"), store.delete_key("a"), store.num_keys()) == (True, False, 1)


def test_many_keys_in_one_call(store):
    keys = [f"key{index}" for index in range(300)]
    store.multi_set(keys, keys)
    store.wait(keys)
    assert store.multi_get(keys) == [key.encode() for key in keys]


@pytest.mark.parametrize("timeout", [0.02, timedelta(milliseconds=1)])
def test_wait_names_the_missing_keys(store, timeout):
    store.set("here", "1")
    with pytest.raises(StoreTimeout, match=r"Wait timeout .* '[\w/]*first', '[\w/]*second'$"):
        store.wait(["first", "here", "second"], timeout)
    store.wait(["here"], timeout)


def test_reads_use_the_stores_timeout(store):
    store.set_timeout(0.02)
    assert store.timeout == timedelta(milliseconds=20)
    for read in (store.get, lambda key: store.multi_get([key]), lambda key: store.wait([key])):
        with pytest.raises(TimeoutError, match="Wait timeout"):
            read("absent")
    store.set("absent", "no more")
    assert store.get("absent") == b"no more"


def test_every_kind_of_write_ends_a_wait_in_another_thread(store):
    writes = {
        "set": lambda key: store.set(key, "1"),
        "add": lambda key: store.add(key, 1),
        "append": lambda key: store.append(key, "1"),
        "compare_set": lambda key: store.compare_set(key, "", "1"),
        "multi_set": lambda key: store.multi_set([key], ["1"]),
    }
    with ThreadPoolExecutor(len(writes) + 1) as pool:
        without_limit = pool.submit(store.wait, list(writes), 0)
        reads = {key: pool.submit(store.get, key) for key in writes}
        for key, write in writes.items():
            with pytest.raises(StoreTimeout):
                store.wait([key], 0.01)
            assert not without_limit.done()
            write(key)
            assert reads[key].result() == b"1"
        without_limit.result()


def test_updates_are_atomic_across_threads(store):
    def work(index):
        store.append("log", str(index))
        return [store.add("n", 1) for _ in range(5)], store.compare_set("winner", "", str(index))

    with ThreadPoolExecutor(6) as pool:
        counts, winners = zip(*pool.map(work, range(6)), strict=True)
    assert sorted(count for some in counts for count in some) == list(range(1, 31))
    assert sorted(store.get("log")) == list(b"012345")
    assert set(winners) == {store.get("winner")}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda store: store.set("key", 1), TypeError, "str or bytes, not int"),
        (lambda store: store.get(1), TypeError, "a key is a str"),
        (lambda store: store.wait("key"), TypeError, "list of keys"),
        (lambda store: store.add("key", 1.5), TypeError, "integer"),
        (lambda store: store.wait(["key"], "5"), TypeError, "timedelta or a number"),
        (lambda store: store.wait(["key"], -1), ConfigError, "positive"),
        (lambda store: store.set_timeout(float("nan")), ConfigError, "positive"),
        (lambda store: store.multi_set(["a", "b"], ["1"]), ConfigError, "2 keys and 1 values"),
        (lambda store: store.set("k" * 4097, "1"), StoreError, "limit is 4096"),
        (lambda store: store.set("key", bytes(2**25 + 1)), StoreError, "over the limit"),
    ],
)
def test_bad_arguments_change_nothing(store, call, error, message):
    with pytest.raises(error, match=message):
        call(store)
    assert store.num_keys() == 0
