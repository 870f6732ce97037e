import pytest

from elaunch import checkpoint


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Has this process save at every step, outside elaunch. Calling it switches to a new, named folder."""

    def switch(name):
        monkeypatch.setenv("ELAUNCH_CHECKPOINT_DIR", str(tmp_path / name))
        return tmp_path / name

    monkeypatch.setattr(checkpoint, "due", lambda: True)
    switch("checkpoints")
    return switch
