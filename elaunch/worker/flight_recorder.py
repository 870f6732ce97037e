"""Hands the agent torch's record of this worker's last collectives: when the agent asks, and at exit.

The bootstrap loads it, perhaps under Python 3.7, so it imports only what is built in. It never imports torch.

The file has a line for each fact, as a word, a space and the rest:
`version 1`, `exiting`, `group NAME RANK,RANK,...`, and `trace JSON` for each of torch's recorders.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys

# These are as in elaunch.worker.folder.
_DOORBELL, _RECORD, _TIMEOUT_DUMP = "collectives-wanted", "collectives", "timeout-dump-"
_C10D = "torch.distributed.distributed_c10d"
# NCCL and XCCL each have a recorder of their own. These leave out stack traces, with which a dump can deadlock.
_DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json", "_dump_xccl_trace_json")
# Each has a new name and an old one. Newer torch prefers the first, and warns when it reads the second.
_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_FILE_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")


def attach(folder: str) -> _Recorder:
    """Returns a recorder that starts once torch.distributed is imported, so other programs get no thread."""
    recorder = _Recorder(folder)
    if _C10D in sys.modules:
        recorder.start()
    else:
        sys.meta_path.insert(0, recorder)
    return recorder


class _Recorder:
    def __init__(self, folder: str) -> None:
        self._folder, self._pid = folder, os.getpid()
        self._started = self._exiting = False
        self._writing = _thread.allocate_lock()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Starts the recorder, and finds nothing. It stays on `sys.meta_path`, which the import system is walking."""
        if name == _C10D and not self._started and os.getpid() == self._pid:
            self.start()

    def note_modules(self, names: list[str]) -> None:
        """Takes note of preloaded modules, which a warm worker gets without a finder."""
        if _C10D in names:
            self.find_spec(_C10D)

    def start(self) -> None:
        """Starts a thread for the agent's requests. A rank that waits in a collective runs no Python signal handler."""
        self._started = True
        atexit.register(self._write_at_exit)
        _turn_on_recording()
        _direct_timeout_dump(self._folder)
        signals = __import__("_signal")
        # The thread inherits this mask, so that the script's signals never go to it.
        mask = signals.pthread_sigmask(
            signals.SIG_BLOCK, [*range(1, 32), *range(signals.SIGRTMIN, signals.NSIG)]
        )
        try:
            os.mkfifo(os.path.join(self._folder, _DOORBELL), 0o600)
            _thread.start_new_thread(self._serve, ())
        except (OSError, RuntimeError):
            pass  # the script matters more than its record
        finally:
            signals.pthread_sigmask(signals.SIG_SETMASK, mask)

    def _serve(self) -> None:
        """Writes the record whenever the agent opens the FIFO. The script is left no descriptor to close or inherit."""
        try:
            while True:
                # This waits for the agent to close its end. Otherwise one request could start a second write, and the
                # dump of all stacks that follows can crash on the frames of a running thread.
                with open(os.path.join(self._folder, _DOORBELL), "rb", buffering=0) as doorbell:
                    doorbell.read()
                self._write()
        except OSError:
            return

    def _write_at_exit(self) -> None:
        if os.getpid() == self._pid:
            self._exiting = True
            self._write()

    def _write(self) -> None:
        if not self._writing.acquire(timeout=1):
            return
        try:
            path = os.path.join(self._folder, _RECORD)
            with open(path + ".partial", "wb") as file:
                file.write(b"version 1\nexiting\n" if self._exiting else b"version 1\n")
                for name in _DUMPS:
                    dump = getattr(sys.modules["torch._C._distributed_c10d"], name, None)
                    if dump:
                        file.write(b"trace " + dump() + b"\n")
                file.write(_group_lines())
            os.rename(file.name, path)
        except Exception:
            pass  # the agent counts this rank as one that left no record
        finally:
            self._writing.release()


def _turn_on_recording() -> None:
    """Gives an older torch the buffer that is the default from 2.11 on. Early builds of 2.11 may lack it too."""
    numbers = getattr(sys.modules.get("torch.version"), "__version__", "").split(".")[:2]
    version = tuple(int(number) for number in numbers if number.isdigit())
    if version <= (2, 11) and not any(name in os.environ for name in _SIZE_VARIABLES):
        # This leaves `os.environ` alone, so a warm start does not take the change for an effect of the import.
        os.putenv(_SIZE_VARIABLES[version < (2, 8)], "2000")


def _direct_timeout_dump(folder: str) -> None:
    """Lets the agent find the record that torch writes when NCCL times out, since the worker then aborts."""
    ours, rank = os.path.join(folder, _TIMEOUT_DUMP), os.environ.get("RANK", "")
    theirs = os.environ.get(_FILE_VARIABLES[0]) or os.environ.get(_FILE_VARIABLES[1])
    if not theirs:
        # Every torch knows the old name, and reads it only at the time-out. The script can still set either.
        os.putenv(_FILE_VARIABLES[1], ours)
        return
    try:  # noqa: SIM105 - contextlib is slow to import
        os.symlink(os.path.abspath(theirs + rank), ours + rank)
    except OSError:
        pass  # the agent counts this rank as one that left no record


def _group_lines() -> bytes:
    """Lists each group's ranks, since torch's recorder does not know the members of gloo's groups."""
    world = sys.modules[_C10D]._world
    names = dict(world.pg_names)
    groups = [(names[group], ranks) for group, ranks in list(world.pg_group_ranks.items()) if group in names]
    return "".join(f"group {name} {','.join(map(str, ranks))}\n" for name, ranks in groups).encode()
