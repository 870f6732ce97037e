"""A pin either fails or holds, whenever it meets a removal, and whatever becomes of that removal."""

import contextlib
import errno
import itertools
import os

import pytest

from elaunch.checkpoint.records import Blob, CheckpointError, CheckpointId, RankShare, WritingRun
from elaunch.checkpoint.repository import Repository
from elaunch.checkpoint.storage import LocalFolder

pytestmark = pytest.mark.usefixtures("no_fsync")

STEP, RUN = CheckpointId(1, 0, 1, "0000000a", 1, 2), WritingRun("0000000a", 1, "", "0000000a")


class Interrupted(LocalFolder):
    """Calls `before` with the number of each call, and has no room even for an empty file if `is_full`."""

    def __init__(self, folder, before, is_full=False):
        super().__init__(str(folder))
        self._before, self._is_full, self._numbers = before, is_full, itertools.count()

    def __getattribute__(self, name):
        if name in ("put", "get", "list", "delete"):
            self._before(next(self._numbers))
            if name == "put" and self._is_full:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return super().__getattribute__(name)


def stored(folder, first_is_absent=False):
    repository = Repository(LocalFolder(str(folder)))
    for rank in (0, 1):
        if first_is_absent and not rank:
            repository.write_absent(STEP, rank)
        else:
            repository.write(STEP, RUN, RankShare(rank, (Blob(f"rank-{rank}.pickle", 1),)), lambda _: [b"x"])
    return repository


def try_to_pin(repository):
    try:
        repository.put_pin(STEP)
    except CheckpointError:
        return False
    return True


def assert_holds(repository):
    """Check that the step outlasts another removal, and is still whole without its pin."""
    for change in (repository.remove, repository.delete_pin):
        change(STEP)
        listing = repository.scan()
        assert listing.whole() == [STEP] and listing.steps[STEP].run == RUN
        assert [repository.verify(STEP, rank) for rank in (0, 1)][1].content == "object"


@pytest.mark.parametrize("first_is_absent", [False, True])
@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize("dies_after", [0, 1, 2, 99])
def test_a_pin_during_a_removal(tmp_path, is_full, dies_after, first_is_absent):
    outcomes = []
    for pin_at in range(12):
        repository = stored(folder := tmp_path / str(pin_at), first_is_absent)

        def before(number, pin_at=pin_at, repository=repository):
            if number == pin_at:
                was_whole = bool(repository.scan().whole())
                outcomes.append(try_to_pin(repository))
                assert outcomes[-1] == was_whole
            if number >= pin_at + dies_after:
                raise SystemExit

        with contextlib.suppress(SystemExit):
            Repository(Interrupted(folder, before, is_full)).remove(STEP)
        if outcomes[pin_at]:
            assert_holds(repository)
    assert outcomes[0] and not outcomes[-1]


def test_a_removal_during_a_pin(tmp_path):
    outcomes = []
    for remove_at in range(5):
        repository = stored(folder := tmp_path / str(remove_at))

        def before(number, remove_at=remove_at, repository=repository):
            if number == remove_at:
                repository.remove(STEP)

        outcomes.append(try_to_pin(Repository(Interrupted(folder, before))))
        if outcomes[-1]:
            assert_holds(repository)
        else:
            assert not repository.scan().whole() and not list(folder.glob("*/*"))
    assert outcomes[-1] and not outcomes[0]


def test_an_empty_file_pins_too(tmp_path):
    repository = stored(tmp_path)
    (next(tmp_path.iterdir()) / "pinned").touch()
    assert_holds(repository)
