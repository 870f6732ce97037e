"""The agent's end of `elaunch.worker.flight_recorder`. These calls block, so they run on a thread."""

import contextlib
import glob
import os
from collections.abc import Iterable
from pathlib import Path

from elaunch.agent.processes.context import WorkerProcess
from elaunch.worker import folder

MAX_FILE_BYTES = 64 * 2**20  # a dump of the default 2,000 entries has about 1 MB


def ring(worker: WorkerProcess) -> bool:
    """Asks a worker for its record. Returns False if it has no thread that listens, as without torch."""
    try:
        os.close(os.open(os.path.join(worker.folder, folder.COLLECTIVES_WANTED), os.O_WRONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def has_file(worker: WorkerProcess) -> bool:
    return os.path.exists(os.path.join(worker.folder, folder.COLLECTIVES))


def read_files(workers: Iterable[WorkerProcess]) -> dict[int, bytes]:
    """Returns the workers' dumps by rank, without those that are missing or too large."""
    found = {}
    for worker in workers:
        with (
            contextlib.suppress(OSError),
            open(os.path.join(worker.folder, folder.COLLECTIVES), "rb") as file,
        ):
            if os.fstat(file.fileno()).st_size <= MAX_FILE_BYTES:
                found[worker.rank] = file.read()
    return found


def read_timeout_dumps(workers: Iterable[WorkerProcess]) -> dict[int, bytes]:
    """Returns by rank what torch wrote when NCCL timed out. A link leads to where the user has sent that file."""
    found = {}
    for worker in workers:
        for path in glob.glob(os.path.join(glob.escape(worker.folder), folder.TIMEOUT_DUMP + "*")):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                is_current = status.st_mtime >= os.lstat(path).st_mtime  # or else an earlier round wrote it
                if is_current and 0 < status.st_size <= MAX_FILE_BYTES:
                    found[worker.rank] = Path(path).read_bytes()
    return found
