import pytest


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The folder that this process's own calls of elaunch.checkpoint use."""
    monkeypatch.setenv("ELAUNCH_CHECKPOINT_DIR", str(tmp_path / "stored"))
    return tmp_path / "stored"
