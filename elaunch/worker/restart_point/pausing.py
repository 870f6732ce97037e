"""Forks the worker, and has the fork wait for the agent to ask for the next round's."""

import contextlib
import gc
import os
import socket
from typing import Any

from elaunch.worker import folder, progress, stopping, teardown
from elaunch.worker.restart_point import hazards
from elaunch.worker.restart_point.fork_state import ForkState
from elaunch.worker.template.files.freshness import Freshness
from elaunch.worker.template.forks import forking, wire
from elaunch.worker.template.process import kernel, randomness, surroundings

# A library that has walked the whole environment, and kept no copy, is taken to depend on every variable but these.
_NEW_IN_EACH_ROUND = frozenset(
    {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE"}
)
_UNWATCHED = (
    "the set-up is only watched from now on, since the main file does not mention restart_from_here()"
)


def offer(bootstrap: dict[str, Any], worker_folder: str) -> None:
    """Returns in this worker, and once more in each later one. `bootstrap` is that module's globals."""
    journal = bootstrap["_journal"]
    set_up = journal.set_up
    set_up.note_native_reads()
    read = set_up.end() - {folder.VARIABLE}
    if folder.CHECKPOINT_SOCKET_VARIABLE in read:
        problem = "it had asked for a checkpoint, which will be out of date"
    elif set_up.has_redirected_a_stream():
        problem = "it had redirected the descriptor of a standard stream"
    else:
        problem = hazards.find()
    is_fit = set_up.was_watched and not problem
    state = ForkState(_seeded(journal), set_up.unseeded, set_up.inputs) if is_fit else None
    try:
        channel = _connect(worker_folder)
    except OSError:  # the round is ending
        return
    with channel, contextlib.suppress(ConnectionError):
        if problem:
            wire.send(channel, ("unfit", f"the script could not be forked there, since {problem}"))
            return
        if not state:
            wire.send(channel, ("unwatched", _UNWATCHED))
            return
        if state.files.temporary_folders:
            wire.send(channel, ("folders", state.files.temporary_folders))
            wire.receive(channel)
            state.files.keep_temporary_folders()
        try:
            child = os.fork()
        except OSError as error:
            wire.send(channel, ("unfit", f"the script could not be forked there ({error.strerror})"))
            return
        if child:
            forking.reaped(child, 0)
            return
        try:
            _RestartPoint(bootstrap, read, state).serve(channel)
        except BaseException as error:
            with contextlib.suppress(OSError):
                wire.send(channel, ("unfit", f"the process that waits at that line raised {error!r}"))
            os._exit(1)  # without the script's exit handlers


class _RestartPoint:
    def __init__(self, bootstrap: dict[str, Any], read: set[str], state: ForkState) -> None:
        self._bootstrap, self._read, self._state = bootstrap, read, state
        self._journal = bootstrap["_journal"]

    def serve(self, channel: socket.socket) -> None:
        """Returns only in a new worker."""
        os.setsid()
        self._state.detach()
        if os.fork():  # so that the script has no child that it does not know
            os._exit(0)
        wire.send(channel, ("ready", os.getpid()))
        collects = gc.isenabled()
        gc.disable()  # a finaliser might remove a file that the running worker still needs
        ending = self._journal.ending
        has_finalisers = ending.has_frozen_finalisers or teardown.has_finalisers(gc.get_objects())
        gc.freeze()
        self._freshness = Freshness({**self._journal.set_up.preloaded_files, **self._journal.set_up.code})
        while True:
            (arguments, variables), (worker_fd,) = wire.receive(channel)
            if problem := self._problem(arguments, variables):
                wire.send(channel, ("unfit", problem))
                os._exit(0)
            if not (parent := os.fork()):
                break
            os.close(worker_fd)
            forking.reaped(parent, 0)
            wire.send(channel, ("forked",))
        channel.close()
        ending.note_fork(has_finalisers)
        self._become_worker(forking.take_assignment(forking.fork_workers([worker_fd])))
        if collects:
            gc.enable()

    def _problem(self, arguments: list[str], variables: dict[str, str]) -> str:
        if arguments != self._bootstrap["arguments"]:
            return "the script's arguments have changed"
        set_up, origin = self._journal.set_up, self._journal.origin
        changed = [
            name for name, value in variables.items() if origin.get(os.fsencode(name)) != os.fsencode(value)
        ]
        for name in changed:
            is_setting = name not in _NEW_IN_EACH_ROUND and not name.startswith("ELAUNCH_")
            if name in self._read or (set_up.has_walked_environment and is_setting):
                return f"the set-up read {name}, which has changed"
        if changed and set_up.has_copied_environment:
            return f"the set-up copied the environment, in which {changed[0]} has changed"
        if problem := self._freshness.outdated():
            return problem
        self._state.files.remove_additions()
        path = self._journal.set_up.inputs.first_changed()
        return path and f"{path}, which the set-up used, has changed"

    def _become_worker(self, assignment: dict[str, Any]) -> None:
        origin = self._journal.origin
        for name, value in assignment["variables"].items():
            key = os.fsencode(name)
            if os.environb.get(key) == origin.get(key):  # or the set-up has put its own there
                os.environ[name] = value
            origin[key] = os.fsencode(value)
        kernel.present_as(assignment["command"], surroundings.environment_of(origin))
        self._state.restore()
        self._journal.resume_in(assignment["folder"])
        self._bootstrap["begin_again"](assignment)
        for module in (progress, stopping):
            vars(module)["_cells"].cache_clear()


def _seeded(journal: Any) -> set[str]:
    """Returns the global generators that the set-up has seeded."""
    # Whatever can tell it for certain overrules the journal, to which a great many draws look like seeding.
    journal.preconditions.note_seeding()
    seeded: set[str] = journal.preconditions.seeded - {"numpy"}
    if journal.set_up.seeded_random is False:
        seeded.discard("random")
    if (generator := randomness.global_generator("numpy")) and generator._bit_generator._seed_seq is None:
        seeded.add("numpy")
    return seeded


def _connect(worker_folder: str) -> socket.socket:
    """Connects to the agent through a descriptor, since the folder's path may be too long for a socket's."""
    channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    directory = os.open(worker_folder, os.O_PATH)
    try:
        channel.setblocking(True)
        channel.connect(f"/proc/self/fd/{directory}/{folder.RESTART_POINT}")
    except OSError:
        channel.close()
        raise
    finally:
        os.close(directory)
    return channel
