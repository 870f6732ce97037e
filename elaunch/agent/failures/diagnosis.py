"""Turns what a dead worker left behind into a failure: what happened, when, and whether it only followed."""

import asyncio
import contextlib
import re
import signal
from collections.abc import Iterable
from functools import partial
from typing import Any

from elaunch.agent.error_file import Recorded, read_error_file
from elaunch.agent.failures.evidence import Evidence, read_evidence
from elaunch.agent.failures.oom import oom_kills
from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.agent.types import describe_exit
from elaunch.rendezvous.protocol.records import Failure, Node, Outcome, Report
from elaunch.rendezvous.protocol.restart_policy import likeliest_cause
from elaunch.threads import FileCalls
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
    """Made when a round starts. `gather` reads the files, and all else judges by what has been gathered."""

    def __init__(self, context: ProcessContext, node: Node, *, first_round: bool) -> None:
        self._context, self._node, self._first_round = context, node, first_round
        self._oom_kills = oom_kills()
        self._declared: dict[int, Failure] = {}
        self.final_failures: dict[int, Failure] = {}  # as reported
        # These are by rank. A thread fills the first two, so a slow disk's answer counts even if it comes late.
        self._evidence: dict[int, Evidence] = {}
        self.error_files: dict[int, Recorded] = {}
        self._stderr: dict[int, str] = {}
        self._gathered: set[int] = set()  # they have exited, and their files were asked for
        self._announced: set[int] = set()  # they were seen to fail before their exit
        self._crash_record_expected = False
        self._log_files = FileCalls()
        self._gathering = asyncio.Lock()

    def expect_crash_record(self) -> None:
        """Some worker has begun to fail. The next `gather` finds out which."""
        self._crash_record_expected = True

    async def gather(self, *, final: bool = False) -> None:
        """Afterwards every exit so far is accounted for. A disk that hangs costs it a second, once."""
        async with self._gathering:
            workers = self._context.workers
            if final:
                self._gathered &= set(self._evidence)
            elif self._crash_record_expected:
                self._crash_record_expected = False
                await self._read_folders(running := self._context.running())
                self._announced |= {w.rank for w in running if self._evidence_of(w).crash.exitcode}
            while exited := [w for w in workers if w.exitcode is not None and w.rank not in self._gathered]:
                if suspects := [worker for worker in exited if self._may_have_failed(worker)]:
                    await asyncio.gather(self._read_folders(suspects), self._read_error_files(suspects))
                for worker in suspects:
                    self._stderr[worker.rank] = self._context.output.stderr_tail(worker.local_rank)
                    await asyncio.sleep(0)  # its pipe may have been full
                self._gathered |= {worker.rank for worker in exited}

    def all_exited(self) -> bool:
        return len(self._gathered) == len(self._context.workers)

    def is_exiting(self, worker: WorkerProcess) -> bool:
        """Whether it has failed by itself, and is still running. One that only lost a peer may hang instead."""
        failure = self._judge(worker) if worker.exitcode is None else None
        return failure is not None and not failure.follower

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
        found = {worker.rank: self._judge(worker) for worker in self._context.workers}
        return {rank: failure for rank, failure in found.items() if failure} | self._declared

    def cause_is_unknown(self, announced: str) -> bool:
        """Whether every failure so far, here and in the announced reason, only reports a lost peer."""
        failures = self.failures().values()
        followers = [failure.follower for failure in failures]
        if announced:
            followers.append(reports_lost_peer(announced))
        return bool(followers) and all(followers)

    def fault_stack(self, worker: WorkerProcess) -> str:
        return self._evidence_of(worker).fault_stack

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

    def _evidence_of(self, worker: WorkerProcess) -> Evidence:
        return self._evidence.get(worker.rank, Evidence())

    def _may_have_failed(self, worker: WorkerProcess) -> bool:
        asked = folder.UNWINDING_SIGNAL in worker.signals_sent
        return worker.exitcode != 0 or asked or self._context.program.returns_value

    async def _read_folders(self, workers: list[WorkerProcess]) -> None:
        def read() -> None:
            for worker in workers:
                self._evidence[worker.rank] = read_evidence(worker.folder)

        with contextlib.suppress(TimeoutError):
            await self._context.files.run(read)

    async def _read_error_files(self, workers: list[WorkerProcess]) -> None:
        """Apart from the rest, since they may be in the log folder, which can hang on its own."""
        with contextlib.suppress(TimeoutError):
            await self._log_files.run(partial(_read_error_files, workers, self.error_files))

    def _judge(self, worker: WorkerProcess) -> Failure | None:
        """A fault in the diagnosis must not end the job, so the exit code alone will do."""
        try:
            return self._examine(worker)
        except Exception as error:
            if not worker.exitcode or worker.exited_at >= (self._context.told_at or float("inf")):
                return None
            summary = f"{describe_exit(worker.exitcode)} (elaunch failed to say more: {error!r})"
            return self.failure_of(worker, worker.exitcode, summary)

    def _examine(self, worker: WorkerProcess) -> Failure | None:
        exitcode, told_at = worker.exitcode, self._context.told_at or float("inf")
        if worker.start_error:
            # In a job that has run, the command is sound, and the node may only be short of memory or pids.
            summary = f"could not be started: {worker.start_error}"
            return self.failure_of(worker, 127, summary, fatal=self._first_round)
        failed_at, intended, raised, detail = self._evidence_of(worker).crash
        if worker.rank in self._announced and failed_at < told_at:
            exitcode = exitcode or intended or 1
        elif exitcode is None or worker.rank not in self._gathered:
            return None
        if unwinding := self._caught_unwinding(worker):
            return unwinding
        if exitcode == 0:
            return self._missing_result(worker) if worker.exited_at < told_at else None
        if recorded := self.error_files.get(worker.rank):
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
        stderr = _last_lines(self._stderr.get(worker.rank, "").splitlines())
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

    def _caught_unwinding(self, worker: WorkerProcess) -> Failure | None:
        """It was asked after the round had failed, so any failure that is no follower ranks before it."""
        evidence = self._evidence_of(worker)
        if folder.UNWINDING_SIGNAL not in worker.signals_sent or evidence.crash.exitcode:
            return None
        asked_at, status, raised, detail = evidence.unwinding
        if not status or reports_lost_peer(detail):
            return None
        summary = f"was handling an exception when its peers failed: {raised or 'SystemExit'}"
        return self.failure_of(worker, status, summary, timestamp=asked_at, detail=shorten(detail))

    def _missing_result(self, worker: WorkerProcess) -> Failure | None:
        evidence = self._evidence_of(worker)
        if not (self._context.program.returns_value and evidence.lacks_result):
            return None
        why = evidence.result_error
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


def _read_error_files(workers: list[WorkerProcess], found: dict[int, Recorded]) -> None:
    for worker in workers:
        if recorded := read_error_file(worker.error_file):
            found[worker.rank] = recorded
