import os
import sys
from datetime import timedelta

import pytest

from elaunch import checkpoint
from elaunch.checkpoint import api
from elaunch.checkpoint.bucket import _OPTIONS, _connect
from tests.support.s3 import Proxy, S3Server

MOMENT = timedelta(milliseconds=1)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Name the folder that this process's own calls use, and have them give up on storage at once."""
    monkeypatch.setenv("ELAUNCH_CHECKPOINT_DIR", str(tmp_path / "stored"))
    monkeypatch.chdir(tmp_path)
    set_everywhere(monkeypatch, READ_PATIENCE_S=0, WRITE_PATIENCE_S=0, FIRST_PAUSE_S=1e-4)
    yield tmp_path / "stored"
    end_run()


@pytest.fixture
def new_run(stored):
    """Return a function that acts as if the script were started again, and gives its latest()."""

    def latest():
        end_run()
        return checkpoint.latest()

    return latest


def end_run():
    if api._process:
        api._process.backend._exiting.set()
    api._process = None


def set_everywhere(monkeypatch, **constants):
    for name, module in list(sys.modules.items()):
        for constant in constants.keys() & vars(module) if name.startswith("elaunch.checkpoint") else ():
            monkeypatch.setattr(module, constant, constants[constant])


@pytest.fixture
def no_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """One shared server. Tests that disturb it start their own."""
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3, stored, monkeypatch):
    """Have this process's own calls use a new bucket through a proxy, and return the proxy with the bucket's name."""
    with Proxy(s3) as proxy:
        for name, value in s3.variables(proxy.url).items():
            monkeypatch.setenv(name, value)
        proxy.name = s3.new_bucket()
        monkeypatch.setenv("ELAUNCH_CHECKPOINT_DIR", f"s3://{proxy.name}/run 7")
        monkeypatch.setitem(
            _OPTIONS["retry_config"], "backoff", {"init_backoff": MOMENT, "max_backoff": 2 * MOMENT}
        )
        yield proxy
        end_run()
        _connect.cache_clear()
