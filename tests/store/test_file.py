import pytest

from elaunch import codec
from elaunch.store import StoreError
from elaunch.store.file import FileStore
from elaunch.store.requests import Add, Set


def test_refused_and_half_written_requests_of_another_user_change_nothing(tmp_path):
    with FileStore(tmp_path / "store", 60) as store:
        store.set("text", "no number")
        with open(store.path, "ab") as log:
            log.write(codec.frame(Add("text", 1)) + codec.frame(Add("count", 2)))
            log.write(codec.frame(Set(["count"], [b"100"]))[:-1])
        assert store.add("count", 1) == 3
        with pytest.raises(StoreError, match="no integer"):
            store.add("text", 1)
        assert store.multi_get(["text", "count"]) == [b"no number", b"3"]
