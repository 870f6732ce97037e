"""The error files of torch's `@record`."""

import contextlib
import math
import os
from typing import Any, NamedTuple

import msgspec

from elaunch.rendezvous.protocol.records import Failure

VARIABLE = "TORCHELASTIC_ERROR_FILE"
MAX_BYTES = 2**20


class Recorded(NamedTuple):
    data: dict[str, Any]
    summary: str
    callstack: str
    timestamp: float


def read_error_file(path: str) -> Recorded | None:
    """Reads an error file, or returns None if it is absent, half written or too large."""
    try:
        with open(path, "rb") as file:
            data = msgspec.json.decode(file.read(MAX_BYTES), type=dict[str, Any])
            written_at = os.fstat(file.fileno()).st_mtime
        message = data["message"]
        extra = data if isinstance(message, str) else message.get("extraInfo", {})
        text = message if isinstance(message, str) else str(message["message"])
        stated = float(extra.get("timestamp", written_at))
        # The file states whole seconds, which cannot tell a cause from its followers.
        timestamp = written_at if not math.isfinite(stated) or abs(written_at - stated) < 2 else stated
        return Recorded(data, text, str(extra.get("py_callstack", "")), timestamp)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def as_error_data(failure: Failure) -> dict[str, Any]:
    extra = {"py_callstack": failure.detail, "timestamp": str(int(failure.timestamp))}
    text = f"rank {failure.rank} on {failure.host} {failure.summary}"
    return {"message": {"message": text, "errorCode": failure.exitcode, "extraInfo": extra}}


def write_launcher_error_file(failure: Failure) -> None:
    """Writes the root cause to the file that a scheduler has named for the launcher, if any."""
    if path := os.environ.get(VARIABLE):
        with contextlib.suppress(OSError), open(path, "wb") as file:
            file.write(msgspec.json.encode(as_error_data(failure)))
