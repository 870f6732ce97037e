"""Tells from an error's text whether it may only be the effect of what another rank did."""

import re
from typing import Literal

Effect = Literal["mismatch", "timeout", "lost peer"]  # These come from another rank's doing.
Symptom = Effect | Literal["broken link"]

# It ends the summary of such a failure. Other nodes know by it, too, that the cause is still to be found.
UNCERTAIN = " (uncertain: the cause may be elsewhere)"

# Not compiled here, since a job that goes well never needs them.
_PATTERNS: dict[Symptom, str] = {
    "mismatch": r"op\.preamble\.length|distributed collective mismatch|Detected mismatch between collectives",
    "timeout": r"Watchdog caught collective|Timed out waiting \d+ms|failed to pass monitoredBarrier"
    r"|\bDistStoreError\b|wait timeout after \d+ms|due to a collective timeout",
    "lost peer": r"Connection closed by (remote )?peer|Connection was likely closed"
    r"|Failed to recv, got 0 bytes|remote process exited|ncclRemoteError|NCCL communicator was aborted"
    r"|\bDistNetworkError\b|connectFullMesh failed|\belaunch\.[\w.]{0,80}(Unavailable|PeerLost|Cancelled)\b",
    # These are the system's words, and the other end may be anything: a rank, a database or a pager.
    "broken link": r"Connection reset by (remote )?peer|Broken pipe",
}
# With one of these in its message or its last frame, a broken link led to another rank.
_BETWEEN_RANKS = (
    r"gloo|nccl|c10d|TCPStore|torch[./]distributed|horovod|mpi4py"
    r"|elaunch[./](collectives|store|rpc|transport)"
)
_HANG = r"no rank made progress for |' passed its limit of "
_FRAME_FILE = r'(?m)^  File "(.*)", line '
# The other end of these is a child process or a server, and no rank.
_NO_RANK = r"/(multiprocessing|torch/utils/data|http|urllib3?|requests|botocore|fsspec)/"
_PLUMBING = r"/python3\.\d+t?/(socket|ssl)\.py$|/torch/_utils\.py$"
_LAST_LINES_CHARACTERS = 2000


def in_text(text: str, source_file: str = "") -> Symptom | None:
    found = (kind for kind, pattern in _PATTERNS.items() if re.search(pattern, text, re.IGNORECASE))
    symptom = next(found, None)
    if symptom == "broken link" and re.search(_BETWEEN_RANKS, text + source_file, re.IGNORECASE):
        return "lost peer"
    return symptom


def of_exception(raised: str, traceback: str) -> Symptom | None:
    """Returns the symptom of the last exception in a chain, whose type and message begin with `raised`."""
    frames, _, message = traceback.rpartition(raised)
    files = [file for file in re.findall(_FRAME_FILE, frames) if not re.search(_PLUMBING, file)]
    if files and re.search(_NO_RANK, files[-1]):
        return None
    library = files[-1].partition("-packages/")[2] if files else ""  # A script's own path may hold any word.
    return in_text(raised + message, library)


def of_stderr(stderr: str, *, aborted: bool) -> Symptom | None:
    """Returns the symptom at the end of stderr or in an abort's words. Earlier warnings may have done no harm."""
    if aborted and "what():" in stderr:
        return in_text(stderr[stderr.rindex("what():") :])
    if aborted and (symptom := in_text(stderr)) in ("mismatch", "timeout"):
        return symptom
    return in_text(stderr[-_LAST_LINES_CHARACTERS:])


def follows_nccl_timeout(stderr: str) -> bool:
    """Returns whether NCCL's watchdog has given up on a collective.

    It then aborts the collective, and the script runs on with a wrong result until the worker is ended. Whatever it
    raises meanwhile is an effect.
    """
    return "Watchdog caught collective operation timeout" in stderr


def leaves_doubt(announced: str) -> bool:
    """Returns whether the reason that a round ends for may not name its cause."""
    return announced.endswith(UNCERTAIN) or bool(in_text(announced))


def is_hang(announced: str) -> bool:
    return bool(re.search(_HANG, announced))
