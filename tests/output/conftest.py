import pytest


@pytest.fixture(autouse=True)
def overflow_base(monkeypatch, tmp_path_factory):
    """Return the TMPDIR under which output waits for a stalled destination."""
    folder = tmp_path_factory.mktemp("overflow")
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder
