"""Offers the calls that a script makes."""

import contextlib
import operator
import os
import time
from collections.abc import Callable, Iterator

from elaunch.checkpoint import objects
from elaunch.checkpoint.backend import CheckpointBackend, say
from elaunch.checkpoint.client import HolderClient
from elaunch.checkpoint.files import Files
from elaunch.checkpoint.holder_calls import OpenSave
from elaunch.checkpoint.non_finite import Baseline
from elaunch.checkpoint.pieces import Payload
from elaunch.checkpoint.places import DIR_VARIABLE
from elaunch.checkpoint.records import CheckpointError
from elaunch.checkpoint.saved import Saved
from elaunch.checkpoint.standalone import Standalone
from elaunch.worker import folder
from elaunch.worker.progress import SAVING, section

# A process that is forked for a later round gets other values, and so starts afresh.
_PLACE_VARIABLES = (folder.VARIABLE, "RANK", "WORLD_SIZE", DIR_VARIABLE)


class Process:
    """Holds what this process knows of its checkpoints."""

    def __init__(self, place: list[str | None]) -> None:
        self.place = place
        rank, world_size = _number("RANK", 0), _number("WORLD_SIZE", 1)
        if os.environ.get(folder.ALONE_VARIABLE):
            rank, world_size = 0, 1
        if rank >= world_size:
            raise CheckpointError(f"RANK is {rank} and WORLD_SIZE is {world_size}. Set both, or neither.")
        self.backend: CheckpointBackend
        if (
            os.environ.get(folder.CHECKPOINT_SOCKET_VARIABLE)
            and os.environ.get(folder.VARIABLE)
            and not _has_own_folder()
        ):
            self.backend = HolderClient(rank, world_size, _number("ELAUNCH_ROUND", 0))
        else:
            self.backend = Standalone(rank, world_size)
        self._calls = self._quiet_calls = 0  # of due(), since the last that asked
        self._latest: Saved | None = None  # the answer since the last save
        self._due_at: float | None = None
        self._last = False
        self.is_awaited = False  # the save that is due is the last, or a user has asked for it
        self.baseline = Baseline(say)
        self.keep_every = 0
        self.finish_earlier: Callable[[], None] = lambda: None  # waits for a save that runs in the background

    def latest(self) -> Saved | None:
        self.finish_earlier()
        found = self.backend.latest()
        if not found or not self._latest or self._latest._found.checkpoint != found.checkpoint:
            self._latest = Saved(self.backend, found) if found else None
        if found and not (found.was_chosen and any(share.non_finite for share in found.shares)):
            self.baseline.resume(found.shares, self.backend.rank, self.backend.world_size)
        return self._latest

    def due(self) -> bool:
        self._calls += 1
        self._due_at = None
        if self._calls <= self._quiet_calls:
            return False
        self.finish_earlier()
        is_due, self._quiet_calls, self._last, self.keep_every, is_asked = self.backend.decide(self._calls)
        self._calls, self.is_awaited = 0, self._last or is_asked
        if is_due:
            self._due_at = time.monotonic()
        return is_due

    @contextlib.contextmanager
    def saving(self, step: int) -> Iterator["Saving"]:
        """Yield a save to finish or open. It is counted even if the block raises before that."""
        # What the script does between due() and save(), such as gathering its state, is part of the stall.
        saving, self._due_at = Saving(self, step, self._due_at or time.monotonic()), None
        try:
            with section(SAVING):
                self.finish_earlier()
                yield saving
        finally:
            if not saving.is_counted:
                with contextlib.suppress(CheckpointError):  # the block's own error says more
                    self.backend.skip_save()

    def note_save(self) -> bool:
        """Note that a save begins, and return whether the round ends after it."""
        if self._latest:
            self._latest._supersede()
        last, self._last, self.is_awaited, self._latest = self._last, False, False, None
        return last


class Saving:
    def __init__(self, process: Process, step: int, began_at: float) -> None:
        self._process, self._step = process, step
        self.began_at, self.is_counted = began_at, False

    def finish(self, payload: Payload) -> None:
        process, self.is_counted = self._process, True
        process.backend.save(self._step, payload, process.baseline, self.began_at, process.note_save())

    def open(self, payload: Payload, may_skip: bool) -> OpenSave | None:
        """Begin a save that is ended later, which only a holder can take."""
        process, self.is_counted = self._process, True
        assert isinstance(process.backend, HolderClient)
        process.note_save()
        return process.backend.open_save(self._step, payload, process.baseline, may_skip)


_process: Process | None = None


def current() -> Process:
    global _process
    place = [os.environ.get(name) for name in _PLACE_VARIABLES]
    if _process is None or _process.place != place:
        _process = Process(place)
    return _process


def _after_fork() -> None:
    """Unmap the holder's buffers in a child, such as a data loader's, which has no use for them."""
    if _process and isinstance(_process.backend, HolderClient):
        _process.backend.forget_mappings()
        _process.finish_earlier = lambda: None


os.register_at_fork(after_in_child=_after_fork)


def latest() -> Saved | None:
    """Return the newest checkpoint that is whole and has been verified, or None. Every rank gets the same answer.

    If a newer one may be there and cannot be read, it waits, and then raises `CheckpointError`.
    """
    return current().latest()


def due() -> bool:
    """Return whether to save now. Call it equally often on every rank, such as once a step; all get the same answers.

    It keeps the time lost to saves near 1%. It is also true once after `elaunchctl checkpoint`, and once before a
    planned stop.
    """
    return current().due()


def is_kept_step(step: int) -> bool:
    """Return whether `--checkpoint-keep-every` is to keep this step. That is known once `due()` has been called."""
    return (every := current().keep_every) > 0 and step % every == 0


def save(step: int, state: object) -> None:
    """Saves this rank's state: anything that pickles, with arrays and tensors anywhere inside.

    Every rank calls it with the same step, and gives None if it has nothing to add. The state has been copied when
    this returns.
    """
    process, step = current(), _checked(step)
    with process.saving(step) as saving:
        rank = process.backend.rank
        saving.finish(Payload(rank, {}) if state is None else objects.Encoded(state).payload(rank))


@contextlib.contextmanager
def writing(step: int) -> Iterator[Files]:
    """Saves the files that the block writes under `files.path` or `files.url`, unless it raises.

    Every rank enters it with the same step, whether or not it writes anything.
    """
    process, step = current(), _checked(step)
    with process.saving(step) as saving:
        files = Files(process.backend)
        try:
            yield files
            saving.finish(files._collect())
        finally:
            files._discard()


def _has_own_folder() -> bool:
    """Return whether the script or a wrapper has named another folder than the job's. It then writes there itself."""
    given = os.environ.get(DIR_VARIABLE, "").strip()
    inherited, _, jobs = os.environ.get(folder.CHECKPOINT_FOLDER_VARIABLE, "").partition("\n")
    if given in ("", inherited) or (
        jobs and os.path.realpath(os.path.expanduser(given)) == os.path.realpath(jobs)
    ):
        return False
    say(
        f"{DIR_VARIABLE} was changed to {given} inside the job, so checkpoints go straight there, and not to memory"
    )
    return True


def _checked(step: int) -> int:
    with contextlib.suppress(TypeError):
        if 0 <= (number := operator.index(step)) < 2**63:
            return number
    shown = repr(step) if isinstance(step, int | float | str | None) else f"a {type(step).__name__}"
    raise CheckpointError(
        f"the step is {shown[:50]}. Give a whole number of 0 or more, as in save(step, state)."
    )


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise CheckpointError(f"{variable} is {text!r}. Set it to a whole number, or unset it.")
    return int(text)
