"""Turns what a dead worker left behind into a failure: what happened, when, and whether it only followed."""

import os
import re
import signal
from collections.abc import Iterable
from typing import Any

from elaunch.agent.failures.error_file import Recorded, read_error_file
from elaunch.agent.failures.oom import oom_kills
from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.agent.types import describe_exit
from elaunch.rendezvous.protocol.records import Failure, Node, Outcome, Report
from elaunch.rendezvous.protocol.restart_policy import likeliest_cause
from elaunch.worker import folder

MAX_DETAIL_LENGTH = 8000
MAX_SUMMARY_LENGTH = 300
TAIL_LINES = 20

_PEER_WENT_AWAY = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|Connection was likely closed|Failed to recv, got 0 bytes"
    r"|remote process exited|ncclRemoteError|NCCL communicator was aborted|Watchdog caught collective"
    r"|\bDistNetworkError\b|connectFullMesh failed|\belaunch\.[\w.]*(Unavailable|PeerLost|Cancelled)\b",
    re.IGNORECASE,
)
_OWN_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGKILL)


class Diagnosis:
    """Made when a round starts."""

    def __init__(self, context: ProcessContext, node: Node, *, first_round: bool) -> None:
        self._context, self._node, self._first_round = context, node, first_round
        self._oom_kills = oom_kills()
        self._declared: dict[int, Failure] = {}
        self.final_failures: dict[int, Failure] = {}  # as reported, since the evidence is removed afterwards

    def declare(self, failure: Failure) -> None:
        """A failure that no exit shows, such as a hang. The rank may be another node's."""
        self._declared.setdefault(failure.rank, failure)

    def failure_of(self, worker: WorkerProcess, exitcode: int, summary: str, **fields: Any) -> Failure:
        node = self._node
        values: dict[str, Any] = {"timestamp": worker.exited_at, "warm": worker.warm} | fields
        return Failure(
            worker.rank,
            worker.local_rank,
            node.id,
            node.name,
            worker.pid or 0,
            exitcode,
            summary=_clean(summary)[:MAX_SUMMARY_LENGTH],
            **values,
        )

    def failures(self) -> dict[int, Failure]:
        """By global rank. Workers that merely died of our stopping them are left out."""
        found = {worker.rank: self._examine(worker) for worker in self._context.workers}
        return {rank: failure for rank, failure in found.items() if failure} | self._declared

    def cause_is_unknown(self, announced: str) -> bool:
        """Whether every failure so far, here and in the announced reason, only reports a lost peer."""
        failures = self.failures().values()
        followers = [failure.follower for failure in failures]
        if announced:
            followers.append(reports_lost_peer(announced))
        return bool(followers) and all(followers)

    def fault_stack(self, worker: WorkerProcess) -> str:
        return _read(worker, folder.FAULT)

    def report(self, outcome: Outcome) -> Report:
        if outcome == "succeeded":
            return Report(outcome)
        failures, told_at = self.failures(), self._context.told_at or 0
        self.final_failures = failures
        stopped = (
            w.rank
            for w in self._context.workers
            if w.rank not in failures and (w.exitcode != 0 or w.exited_at > told_at)
        )
        return Report(
            "failed" if failures else "stopped",
            likeliest_cause(failures.values()),
            tuple(failures),
            tuple(stopped),
        )

    def _examine(self, worker: WorkerProcess) -> Failure | None:
        exitcode, told_at = worker.exitcode, self._context.told_at or float("inf")
        if worker.start_error:
            # In a job that has run, the command is sound, and the node may only be short of memory or pids.
            summary = f"could not be started: {worker.start_error}"
            return self.failure_of(worker, 127, summary, fatal=self._first_round)
        if exitcode is None:
            return None
        if unwinding := self._caught_unwinding(worker):
            return unwinding
        if exitcode == 0:
            return self._missing_result(worker) if worker.exited_at < told_at else None
        failed_at, intended, raised, detail = _read_crash(worker, folder.CRASH)
        if recorded := self._recorded(worker):
            failed_at = min(failed_at or recorded.timestamp, recorded.timestamp)
            if not raised:
                raised, detail = recorded.summary.partition("\n")[0], recorded.callstack or recorded.summary
        if failed_at and failed_at < told_at:
            if -exitcode in worker.signals_sent:  # we cut its exit short
                exitcode = intended or 1
        elif worker.exited_at >= told_at and (
            -exitcode not in _OWN_FAULTS or -exitcode in worker.signals_sent
        ):
            return None
        if raised.startswith(folder.NOT_RUNNABLE):
            # Python exits with 1 for a missing module, and with 2, as we do, for a missing script.
            # In a job that has run, the module exists, and its file system may only be away for a moment.
            return self.failure_of(worker, 2, raised, fatal=self._first_round, warm=False)
        summary = describe_exit(exitcode) + (f": {raised}" if raised else "")
        if exitcode == -signal.SIGKILL and oom_kills() > self._oom_kills:
            summary += ": out of memory, by the OOM-kill count of its cgroup"
        stderr = _last_lines(self._context.output.stderr_tail(worker.local_rank).splitlines())
        fault = self.fault_stack(worker)
        detail = detail or "\n\n".join(
            filter(None, (stderr and f"The end of its stderr:\n{stderr}", fault.strip()))
        )
        evidence = detail[detail.rfind(raised) :] if raised else stderr[-2000:]
        return self.failure_of(
            worker,
            exitcode,
            summary,
            timestamp=failed_at or worker.exited_at,
            detail=shorten(detail),
            error_file=_clean(worker.error_file) if recorded else "",
            follower=exitcode == -signal.SIGPIPE
            or (-exitcode not in _OWN_FAULTS and reports_lost_peer(evidence)),
        )

    def _recorded(self, worker: WorkerProcess) -> Recorded | None:
        """Looking into a log folder that has stalled would stall the agent."""
        in_log_folder = os.path.dirname(worker.error_file) != worker.folder
        if in_log_folder and not self._context.output.rank_folder(worker.local_rank):
            return None
        return read_error_file(worker.error_file)

    def _caught_unwinding(self, worker: WorkerProcess) -> Failure | None:
        """It was asked after the round had failed, so any failure that is no follower ranks before it."""
        if folder.UNWINDING_SIGNAL not in worker.signals_sent or _read_crash(worker, folder.CRASH)[0]:
            return None
        asked_at, status, raised, detail = _read_crash(worker, folder.UNWINDING)
        if not status or reports_lost_peer(detail):
            return None
        summary = f"was handling an exception when its peers failed: {raised or 'SystemExit'}"
        return self.failure_of(worker, status, summary, timestamp=asked_at, detail=shorten(detail))

    def _missing_result(self, worker: WorkerProcess) -> Failure | None:
        if not self._context.program.returns_value or os.path.exists(
            os.path.join(worker.folder, folder.RESULT)
        ):
            return None
        why = _read(worker, folder.RESULT_ERROR)
        summary = (
            f"returned a value that cannot be sent back: {why}"
            if why
            else "exited before its function returned"
        )
        return self.failure_of(worker, 1, summary, fatal=True)


def reports_lost_peer(text: str) -> bool:
    return bool(_PEER_WENT_AWAY.search(text))


def shorten(detail: str) -> str:
    """Every node gets the text, so it is bounded. Tracebacks end with what matters, and stacks begin with it."""
    detail, half = _clean(detail).rstrip(), MAX_DETAIL_LENGTH // 2
    return detail if len(detail) <= MAX_DETAIL_LENGTH else f"{detail[:half]}\n[…]\n{detail[-half:]}"


def _clean(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _last_lines(lines: Iterable[str]) -> str:
    return "\n".join([line for line in lines if line.strip()][-TAIL_LINES:])


def _read(worker: WorkerProcess, name: str) -> str:
    try:
        with open(os.path.join(worker.folder, name), encoding="utf-8", errors="replace") as file:
            return file.read(2**20)
    except OSError:
        return ""


def _read_crash(worker: WorkerProcess, name: str) -> tuple[float, int, str, str]:
    """When it began to fail, with which exit code, and with which exception and traceback."""
    try:
        time, code, summary, detail = _read(worker, name).split("\n", 3)
        return (float(time), int(code), summary, detail) if int(code) else (0, 0, "", "")
    except ValueError:
        return 0, 0, "", ""
