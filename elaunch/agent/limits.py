"""Names the resource limit behind an error, so that the user knows what to raise."""

import contextlib
import errno
import os
import resource
from collections.abc import Iterator

from elaunch.errors import NodeError

# The agent's own sockets and pipes, and each worker's stdout and stderr. Log files come on top.
_OWN_DESCRIPTORS, _DESCRIPTORS_PER_WORKER = 28, 2
_FILE_SLACK_BYTES = 8192  # for a worker's arguments and its own variables

# With the unit in which bash counts each.
_ULIMITS = {
    "n": (resource.RLIMIT_NOFILE, 1),
    "u": (resource.RLIMIT_NPROC, 1),
    "f": (resource.RLIMIT_FSIZE, 1024),
    "v": (resource.RLIMIT_AS, 1024),
    "d": (resource.RLIMIT_DATA, 1024),
    "s": (resource.RLIMIT_STACK, 1024),
}
# The keeper sends an error's text alone.
_CODES_BY_TEXT = {os.strerror(code): code for code in (errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.EFBIG)}
_HUGE_STACK_KIB = 2**20  # each thread reserves as much as the limit


def check_limits(workers: int, *, lifts_own: bool) -> None:
    """Refuses limits under which no round could start. `lifts_own`: the agent will use its hard limit on files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    own, limit = len(os.listdir("/proc/self/fd")) + _OWN_DESCRIPTORS, hard if lifts_own else soft
    if limit < (needed := own + _DESCRIPTORS_PER_WORKER * workers):
        raise NodeError(
            f"{workers} worker(s) need at least {needed} open files, and ulimit -n allows {limit}. Raise it."
        )
    # The limit also holds for the files in memory through which workers get their environment.
    needed = _FILE_SLACK_BYTES + sum(len(name) + len(value) for name, value in os.environb.items())
    if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < needed:
        raise NodeError(f"starting a worker takes files of up to {needed // 1024 + 1} KiB. {_raise('f')}")


def remedy_for(error: BaseException) -> str:
    """Says which limit to change, or returns nothing if no limit is to blame."""
    code = error.errno if isinstance(error, OSError) else _CODES_BY_TEXT.get(str(error))
    if isinstance(error, MemoryError) or code == errno.ENOMEM:
        return _raise("vd", otherwise="Free some memory.")
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        if _ulimit("s") > _HUGE_STACK_KIB:
            return f"Lower ulimit -s (now {_ulimit('s')}), which each thread reserves."
        return _raise("vdu", "the cgroup's pids.max")
    if code == errno.EAGAIN:
        return _raise("u", "the cgroup's pids.max")
    if code == errno.EMFILE:
        return _raise("n")
    if code == errno.EFBIG:
        return _raise("f")
    return ""


def with_remedy(error: BaseException) -> str:
    text = getattr(error, "strerror", None) or str(error) or "out of memory"
    return f"{text}. {remedy}" if (remedy := remedy_for(error)) else str(error)


@contextlib.contextmanager
def naming_limits() -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError, RuntimeError) as error:
        if remedy_for(error):
            raise NodeError(f"this process has run into a limit: {with_remedy(error)}") from None
        raise


def _raise(letters: str, *others: str, otherwise: str = "") -> str:
    limits = [f"ulimit -{letter} (now {value})" for letter in letters if (value := _ulimit(letter)) >= 0]
    return f"Raise {' or '.join([*limits, *others])}." if limits or others else otherwise


def _ulimit(letter: str) -> int:
    """Returns the soft limit in bash's unit, or a negative number if there is none."""
    kind, unit = _ULIMITS[letter]
    return resource.getrlimit(kind)[0] // unit
