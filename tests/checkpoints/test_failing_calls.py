"""Fails each call to storage in turn, through a resume, two saves and their pruning."""

import errno
import itertools
import os
import shutil

import pytest

from elaunch import checkpoint
from elaunch.checkpoint.storage import LocalFolder
from tests.checkpoints.conftest import end_run, set_everywhere
from tests.checkpoints.rig import stored_steps


def save(step):
    if step % 2:
        with checkpoint.writing(step) as files:
            (files.path / "inner").mkdir()
            (files.path / "inner/step").write_text(str(step))
    else:
        checkpoint.save(step, step)


def resume():
    saved = checkpoint.latest()
    assert saved, "the run starts from nothing"
    if saved.step % 2:
        with saved._open("inner/step") as file:
            assert int(file.read()) == saved.step
    else:
        assert saved.load() == saved.step
    return saved.step


class Faults:
    """Fails the call of that number, and all later ones if `lasts`. A put that fails writes half of its bytes."""

    def __init__(self, monkeypatch, folder, code, lasts):
        self.failing, self.calls = None, 0
        for verb in ("put", "get", "list", "delete"):
            real = getattr(LocalFolder, verb)

            def call(storage, key, *arguments, real=real, verb=verb, **options):
                if storage._root == str(folder) and self.failing:
                    self.calls += 1
                    if self.calls == self.failing or (lasts and self.calls > self.failing):
                        if verb == "put" and code != errno.EACCES and not (folder / key).exists():
                            data = b"".join(arguments[0])
                            real(storage, key, [data[: len(data) // 2]], **options)
                        raise OSError(code, os.strerror(code))
                return real(storage, key, *arguments, **options)

            monkeypatch.setattr(LocalFolder, verb, call)


@pytest.mark.slow("ENOSPC", "EACCES")
@pytest.mark.parametrize("lasts", [False, True], ids=["once", "for good"])
@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC, errno.EACCES], ids=errno.errorcode.get)
def test_every_call_may_fail(stored, tmp_path, monkeypatch, no_fsync, code, lasts):
    for step in (1, 2, 3):
        save(step)
    before = shutil.copytree(stored, tmp_path / "before")
    faults, failures = Faults(monkeypatch, stored, code, lasts), 0
    if not lasts:
        set_everywhere(monkeypatch, READ_PATIENCE_S=30, WRITE_PATIENCE_S=30)
    for number in itertools.count(1):
        end_run()
        shutil.rmtree(stored)
        shutil.copytree(before, stored)
        faults.failing, faults.calls, saved = number, 0, 3
        try:
            assert resume() == 3
            for step in (4, 5):
                save(step)
                saved = step
        except checkpoint.CheckpointError as error:
            assert lasts and os.strerror(code) in str(error), f"call {number}"
            failures += 1
            if "is not in storage" in str(error):
                assert stored_steps("rescued-checkpoints") == [saved + 1]
                shutil.rmtree("rescued-checkpoints")
        calls, faults.failing = faults.calls, None
        end_run()
        assert resume() in (saved, min(5, saved + 1)), f"call {number}"
        if not lasts:  # the next save makes good whatever could not be deleted
            save(6)
            assert set(stored_steps(stored)) in ({4, 5, 6}, {5, 6}), f"call {number}"
        if calls < number:
            break
    assert number > 60 and bool(failures) == lasts
