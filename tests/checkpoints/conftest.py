import os
import sys

import pytest

from elaunch import checkpoint
from elaunch.checkpoint import api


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
