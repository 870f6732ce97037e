"""What libraries remember by themselves must not keep later imports cold."""

import pytest

from elaunch.worker.template.process.shared_state import SharedState

pytestmark = pytest.mark.optin  # regex comes with transformers.


def test_compiling_a_pattern_changes_no_shared_state(monkeypatch):
    import regex

    def changed():
        return [change.part.path for change in state.changes() if change.part.path[0].startswith("regex")]

    regex.compile("first")
    state = SharedState()
    regex.compile("second")
    assert changed() == []
    monkeypatch.setattr(regex, "DEFAULT_VERSION", regex.VERSION1)
    assert changed() == [("regex",)]
