"""Chooses where checkpoints go: the folder that the user named, the default one, or a place of last resort."""

import os
import re
import socket
import sys

from elaunch.checkpoint import layout
from elaunch.checkpoint.records import digest_of
from elaunch.checkpoint.rules.catalog import DEFAULT_PREFIX
from elaunch.checkpoint.rules.folder import Place, Writer
from elaunch.checkpoint.storage import LocalFolder
from elaunch.folders import is_url

DIR_VARIABLE = "ELAUNCH_CHECKPOINT_DIR"
DEFAULT_PARENT = "checkpoints"
RESCUED = "rescued-checkpoints"


def working_folder() -> str:
    """Return the working folder, or a path that leads to it if it has been removed."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "/proc/self/cwd"


def writer_of(process: layout.Process | None, host: str = "") -> Writer:
    """Describe this node. The working folder is the first resort, since it often outlasts the job and is shared."""
    working, name = working_folder(), f"elaunch-{RESCUED}-{os.urandom(4).hex()}"
    temporary = dict.fromkeys((os.environ.get("TMPDIR") or "/tmp", "/var/tmp", "/dev/shm"))
    private = [Place(os.fsencode(os.path.join(working, base, name)), True) for base in temporary]
    return Writer(
        host or socket.gethostname(), process, (Place(os.fsencode(os.path.join(working, RESCUED))), *private)
    )


def default_parent() -> str:
    return os.path.join(working_folder(), DEFAULT_PARENT)


def own_command() -> list[str]:
    """Return this program's script, module or code and its arguments as typed, since it may change `sys.argv`."""
    if "--multiprocessing-fork" in sys.orig_argv:  # its own command line differs each time
        return as_recorded(sys.argv)
    words = sys.orig_argv[1:]
    while (
        words and re.fullmatch(r"-[^cm-].*|--.+", words[0]) and not re.fullmatch(r"-[a-zA-Z]+[cm]", words[0])
    ):
        words = words[2 if words[0] in ("-W", "-X", "--check-hash-based-pycs") else 1 :]
    return as_recorded(words or [""])


def as_recorded(command: list[str]) -> list[str]:
    """Spell a command alike however it was started, so that two can be compared."""
    if command[0] and not command[0].startswith("-") and "/" in command[0]:
        command = [
            os.path.relpath(os.path.join(working_folder(), command[0]), working_folder()),
            *command[1:],
        ]
    words = (word for word in command if not word.startswith(("--local-rank=", "--local_rank=")))
    return [os.fsencode(word).decode(errors="backslashreplace") for word in words]


def folder_of_command(command: list[str]) -> str:
    """Return the default folder outside elaunch. Code that was typed or piped in is never the same command twice."""
    is_known = command[0] not in ("", "-")
    digest = digest_of([os.fsencode("\0".join(command))]) if is_known else os.urandom(4).hex()
    return os.path.join(default_parent(), DEFAULT_PREFIX + digest[:8])


def wrong_folder(folder: str) -> str:
    """Say why a named folder cannot be a run's, if it is one checkpoint or lies inside one."""
    for path in [folder] if is_url(folder) else [folder, os.path.realpath(folder)]:
        for number, name in enumerate(names := path.split("/")):
            if layout.parse_step_name(name):
                return (
                    f"{folder} is {'inside ' * (number < len(names) - 1)}one checkpoint, not a run's folder. Give "
                    f"{'/'.join(names[:number])} to resume from the newest, or name this step with --resume-from."
                )
    if not is_url(folder) and os.path.isfile(os.path.join(folder, "rank-0.json")):
        return (
            f"{folder} is one checkpoint, not a run's folder. Give the folder that holds the step-* folders."
        )
    return ""


def step_behind(path: str) -> str:
    """Return the step's own folder if the path is a link to one, such as "best", and otherwise the path."""
    if is_url(path) or layout.parse_step_name(os.path.basename(path)):
        return path
    return target if layout.parse_step_name(os.path.basename(target := os.path.realpath(path))) else path


def write_problem(folder: str) -> str:
    """Say why a named folder cannot be written, without making it. Only a write can tell that of a bucket."""
    if is_url(folder):
        return ""
    path = _nearest_existing(folder)
    if not os.path.isdir(path):
        return f"{path} is no folder"
    space = os.statvfs(path)
    if space.f_flag & os.ST_RDONLY:
        return "its file system is read-only"
    if not os.access(path, os.W_OK | os.X_OK):
        return f"this user may not write in {path}"
    return "its file system is full" if space.f_blocks and not space.f_bavail else ""


def is_empty(folder: str) -> bool:
    """Return whether a mounted folder is missing or empty. Raise `OSError` if that cannot be found out."""
    return not LocalFolder(folder).list("")


def _nearest_existing(path: str) -> str:
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path
