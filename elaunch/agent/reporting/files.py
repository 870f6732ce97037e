"""One node's files in a run's folder. The disk is touched only on the log folder's thread."""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import msgspec

from elaunch.agent.output.files import LogFolder, file_name
from elaunch.agent.reporting import records
from elaunch.agent.reporting.records import Record, Result

MAX_UNWRITTEN_BYTES = 8 * 2**20


class RecordFiles:
    """Writes this node's own log, since appends from several hosts can overwrite each other on NFS."""

    def __init__(self, logs: LogFolder, run_folder: str, node: str, node_id: str) -> None:
        self._logs, self._node_id = logs, node_id
        self._stem = os.path.join(run_folder, records.EVENTS_FOLDER, f"{file_name(node[:100])}_{node_id}")
        self._result_path = os.path.join(run_folder, records.RESULT_FILE)
        self._unwritten = bytearray()  # kept through a full disk, so that the log resumes without a gap
        self._lock = threading.Lock()

    def append(self, record: Record, statuses: Mapping[str, object] = {}) -> None:
        line = _encode(record, statuses) + b"\n"
        with self._lock:
            if len(self._unwritten) > MAX_UNWRITTEN_BYTES:
                return
            self._unwritten += line
        self._submit(self._write_log)

    def mark_alive(self, record: Record, statuses: Mapping[str, object]) -> None:
        if not self._logs.notice_stall():
            self._submit(self._write_log)
            line = _encode(record, statuses) + b"\n"
            self._submit(partial(self._replace, self._stem + records.LATEST_SUFFIX, line))

    def write_result(self, result: Result) -> None:
        data = msgspec.json.format(_encode(result)) + b"\n"
        write = self._replace if result.verdict else self._create
        self._submit(partial(write, self._result_path, data))

    def retract_result(self) -> None:
        """Removes a result without a verdict, which a node wrote as it left a job that has gone on."""
        if not self._logs.notice_stall():
            self._submit(self._retract_result)

    def remove_alive_mark(self) -> None:
        self._submit(self._remove_alive_mark)

    def _submit(self, task: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                task()
            except OSError as error:
                self._logs.report_error(error)

        self._logs.writer.submit(attempt)

    def _write_log(self) -> None:
        if not self._unwritten:
            return
        os.makedirs(os.path.dirname(self._stem), exist_ok=True)
        # Closed each time, since only that shows the data to other NFS clients.
        with open(self._stem + records.LOG_SUFFIX, "ab", buffering=0) as file:
            while self._unwritten:
                written = file.write(bytes(self._unwritten))
                with self._lock:
                    del self._unwritten[:written]

    def _replace(self, path: str, data: bytes) -> None:
        partial_path = os.path.join(os.path.dirname(path), f".partial-{self._node_id}")
        with suppress(FileNotFoundError):
            os.unlink(partial_path)
        self._create(partial_path, data)
        os.replace(partial_path, path)

    def _create(self, path: str, data: bytes) -> None:
        """Writes a new file. It leaves one that is there already, which may hold a verdict."""
        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            with open(path, "xb") as file:
                file.write(data)
        except FileExistsError:
            pass
        except OSError:
            with suppress(OSError):
                os.unlink(path)
            raise

    def _retract_result(self) -> None:
        with (
            suppress(FileNotFoundError, ValueError, msgspec.DecodeError),
            open(self._result_path, "rb") as file,
        ):
            if msgspec.json.decode(file.read(), type=Result).verdict is None:
                os.unlink(self._result_path)

    def _remove_alive_mark(self) -> None:
        if not self._unwritten:
            with suppress(FileNotFoundError):
                os.unlink(self._stem + records.LATEST_SUFFIX)


def _encode(record: Record | Result, statuses: Mapping[str, object] = {}) -> bytes:
    fields = msgspec.to_builtins(record, enc_hook=str) | msgspec.to_builtins(dict(statuses))
    try:
        return msgspec.json.encode(fields)
    except UnicodeEncodeError:  # names and paths that are not UTF-8
        import json

        return json.dumps(fields, ensure_ascii=False).encode(errors="replace")
