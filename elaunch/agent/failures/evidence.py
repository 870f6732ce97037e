"""Reads what a worker left in its private folder. These calls block, so they run on a thread."""

import os
import re
from typing import NamedTuple

from elaunch.worker import folder

_MAX_CHARACTERS = 2**20


class Crash(NamedTuple):
    """The bootstrap's record of an exception or a failing `sys.exit`. All fields are empty if there is none."""

    failed_at: float = 0.0
    exitcode: int = 0
    raised: str = ""
    traceback: str = ""


class Evidence(NamedTuple):
    crash: Crash = Crash()
    unwinding: Crash = Crash()  # the exception that it was handling when the agent asked
    fault_stack: str = ""
    lacks_result: bool = False
    result_error: str = ""
    killed_children: tuple[tuple[int, int], ...] = ()  # each one's pid and signal


def read_evidence(worker_folder: str) -> Evidence:
    return Evidence(
        _read_crash(worker_folder, folder.CRASH),
        _read_crash(worker_folder, folder.UNWINDING),
        _read(worker_folder, folder.FAULT),
        not os.path.exists(os.path.join(worker_folder, folder.RESULT)),
        _read(worker_folder, folder.RESULT_ERROR),
        tuple(
            (int(pid), int(signum))
            for pid, signum in re.findall(
                r"(\d{1,9}) (\d{1,2})\n", _read(worker_folder, folder.KILLED_CHILDREN)
            )
        ),
    )


def _read(worker_folder: str, name: str) -> str:
    try:
        with open(os.path.join(worker_folder, name), encoding="utf-8", errors="replace") as file:
            return file.read(_MAX_CHARACTERS)
    except OSError:
        return ""


def _read_crash(worker_folder: str, name: str) -> Crash:
    try:
        time, code, summary, detail = _read(worker_folder, name).split("\n", 3)
        return Crash(float(time), int(code), summary, detail) if int(code) else Crash()
    except ValueError:
        return Crash()
