"""Turns what a dead worker left behind into a failure: what happened, when, and whether it only followed."""

import asyncio
import contextlib
import signal
from collections.abc import Iterable
from typing import Any

from elaunch.agent.error_file import Recorded, read_error_file
from elaunch.agent.failures import symptoms
from elaunch.agent.failures.evidence import Evidence, read_evidence
from elaunch.agent.failures.oom import memory_in_use, oom_kills
from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.agent.types import describe_exit, signal_name
from elaunch.rendezvous.protocol.policy.restarts import likeliest_cause
from elaunch.rendezvous.protocol.records import Failure, Node, Outcome, Report
from elaunch.threads import FileCalls
from elaunch.worker import folder

MAX_DETAIL_LENGTH = 8000
MAX_SUMMARY_LENGTH = 300
MAX_LINE_LENGTH = 2000
TAIL_LINES = 20

_OWN_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGKILL)


class Diagnosis:
    """Judges one round's workers. `gather` reads the files, and all else judges by what has been gathered."""

    def __init__(self, context: ProcessContext, node: Node, *, first_round: bool, world_size: int) -> None:
        self._context, self._node, self._first_round = context, node, first_round
        self._has_peers = world_size > 1
        self._oom_kills = oom_kills()
        self._why_killed = ""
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
        """Notes that some worker has begun to fail. The next `gather` finds out which."""
        self._crash_record_expected = True

    async def gather(self, *, final: bool = False) -> None:
        """Reads what the workers that have exited left behind. A disk that hangs costs it a second, once."""
        async with self._gathering:
            workers = self._context.workers
            if final:
                self._gathered &= set(self._evidence)
            elif self._crash_record_expected:
                self._crash_record_expected = False
                await self._read_folders(running := self._context.running())
                for worker in running:
                    if (evidence := self.evidence_of(worker)).crash.exitcode:
                        self._announced.add(worker.rank)
                    if evidence.crash.raised or evidence.unwinding.raised:
                        self._stderr[worker.rank] = self._context.output.stderr_tail(worker.local_rank)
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
        """Returns whether the worker has failed by itself and still runs. One that only lost a peer may hang."""
        return worker.exitcode is None and worker.rank in self._announced and not self.symptom_of(worker)

    def declare(self, failure: Failure) -> None:
        """Adds a failure that no exit shows, such as a hang. The rank may be another node's."""
        self._declared.setdefault(failure.rank, failure)

    def conclude(self, failure: Failure) -> None:
        """Replaces what was declared with the cause that a look at all ranks has found."""
        self._declared = {failure.rank: failure}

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
            summary=summarise(summary, uncertain=values.get("uncertain", False)),
            **values,
        )

    def failures(self) -> dict[int, Failure]:
        """Returns the failures by global rank. Workers that merely died of our stopping them are left out."""
        found = {worker.rank: self._judge(worker) for worker in self._context.workers}
        return {rank: failure for rank, failure in found.items() if failure} | self._declared

    def cause_is_unknown(self, announced: str) -> bool:
        """Returns whether every failure so far, here and in the announced reason, may only be an effect."""
        failures = self.failures().values()
        followers = [failure.follower or failure.broken_link for failure in failures]
        if announced:
            followers.append(symptoms.leaves_doubt(announced))
        return bool(followers) and all(followers)

    def has_own_failure(self) -> bool:
        """Returns whether a worker has failed, or handles an exception, for a reason that is no other rank's."""
        found = (self._judge(worker) or self._caught_unwinding(worker) for worker in self._context.workers)
        return any(failure and not failure.follower for failure in found)

    def evidence_of(self, worker: WorkerProcess) -> Evidence:
        return self._evidence.get(worker.rank, Evidence())

    def symptom_of(self, worker: WorkerProcess) -> symptoms.Effect | None:
        """Returns what marks its failure, or the exception that it was handling, as another rank's doing."""
        symptom = self._any_symptom_of(worker)
        return None if symptom == "broken link" else symptom

    def _any_symptom_of(self, worker: WorkerProcess) -> symptoms.Symptom | None:
        evidence, exitcode = self.evidence_of(worker), worker.exitcode or 0
        crash = evidence.crash if evidence.crash.exitcode else evidence.unwinding
        if -exitcode in _OWN_FAULTS and -exitcode not in worker.signals_sent:
            return None
        if crash.raised and symptoms.follows_nccl_timeout(self._stderr.get(worker.rank, "")):
            return "timeout"
        if crash.raised:
            return None if evidence.killed_children else symptoms.of_exception(crash.raised, crash.traceback)
        if recorded := self.error_files.get(worker.rank):
            return symptoms.in_text(recorded.summary)
        if exitcode == -signal.SIGPIPE:
            return "broken link"
        return symptoms.of_stderr(self._stderr.get(worker.rank, ""), aborted=exitcode == -signal.SIGABRT)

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
        """Reads the error files on a thread of their own, since the log folder can hang by itself."""

        def read() -> None:
            for worker in workers:
                if recorded := read_error_file(worker.error_file):
                    self.error_files[worker.rank] = recorded

        with contextlib.suppress(TimeoutError):
            await self._log_files.run(read)

    def _judge(self, worker: WorkerProcess) -> Failure | None:
        """Returns the worker's failure, if any. If the diagnosis itself fails, the exit code alone will do."""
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
        failed_at, intended, raised, detail = self.evidence_of(worker).crash
        if raised and folder.UNWINDING_SIGNAL in worker.signals_sent:
            told_at = worker.asked_to_exit_at  # it may have closed its connections first, and raised only now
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
        stderr = _last_lines(self._stderr.get(worker.rank, "").splitlines())
        fault = self.evidence_of(worker).fault_stack
        detail = detail or "\n\n".join(
            filter(None, (stderr and f"The end of its stderr:\n{stderr}", fault.strip()))
        )
        follower = self.symptom_of(worker) is not None
        return self.failure_of(
            worker,
            exitcode,
            self._describe(worker, exitcode, raised),
            timestamp=failed_at or worker.exited_at,
            detail=shorten(detail),
            error_file=_clean(worker.error_file) if recorded else "",
            follower=follower,
            uncertain=follower and self._has_peers,
            broken_link=self._any_symptom_of(worker) == "broken link",
        )

    def _describe(self, worker: WorkerProcess, exitcode: int, raised: str) -> str:
        text = describe_exit(exitcode)
        if exitcode == -signal.SIGKILL:
            text += self._explain_kill()
        elif exitcode == -signal.SIGABRT and not raised:
            _, found, words = self._stderr.get(worker.rank, "").rpartition("what():")
            raised = _without_source_path(words.strip().partition("\n")[0]) if found else ""
        text += self._describe_children(worker)
        return f"{text}: {raised}" if raised else text

    def _describe_children(self, worker: WorkerProcess) -> str:
        if not (killed := self.evidence_of(worker).killed_children):
            return ""
        pid, signum = killed[0]
        lack = " for lack of memory" if signum == signal.SIGKILL and oom_kills() > self._oom_kills else ""
        return f" after its child process {pid} was killed by {signal_name(signum)}{lack}"

    def _explain_kill(self) -> str:
        """Says where a SIGKILL came from. It looks once, while the figures are near those at the kill."""
        if not self._why_killed:
            if oom_kills() > self._oom_kills:
                self._why_killed = f": out of memory, by the OOM-kill count of its cgroup ({memory_in_use()})"
            else:
                self._why_killed = f", which elaunch did not send ({memory_in_use()})"
        return self._why_killed

    def _caught_unwinding(self, worker: WorkerProcess) -> Failure | None:
        """Returns the exception that the worker was handling after the round had failed, as its failure."""
        evidence = self.evidence_of(worker)
        if folder.UNWINDING_SIGNAL not in worker.signals_sent or evidence.crash.exitcode:
            return None
        asked_at, status, raised, detail = evidence.unwinding
        if not status or self.symptom_of(worker):
            return None
        summary = f"was handling an exception{self._describe_children(worker)} when its peers failed"
        summary += f": {raised or 'SystemExit'}"
        return self.failure_of(
            worker,
            status,
            summary,
            timestamp=asked_at,
            detail=shorten(detail),
            broken_link=self._any_symptom_of(worker) == "broken link",
        )

    def _missing_result(self, worker: WorkerProcess) -> Failure | None:
        evidence = self.evidence_of(worker)
        if not (self._context.program.returns_value and evidence.lacks_result):
            return None
        if evidence.result_error:
            summary = f"returned a value that cannot be sent back: {evidence.result_error}"
        else:
            summary = "exited before its function returned"
        return self.failure_of(worker, 1, summary, fatal=True)


def summarise(text: str, *, uncertain: bool = False) -> str:
    """Cuts a summary to length. The note of doubt comes last, and is never cut off."""
    doubt = symptoms.UNCERTAIN if uncertain else ""
    return _clean(text)[: MAX_SUMMARY_LENGTH - len(doubt)] + doubt


def shorten(detail: str) -> str:
    """Cuts the middle out of a long detail: tracebacks end with what matters, and stacks begin with it."""
    lines = _clean(detail).rstrip().split("\n")
    detail = "\n".join(
        line if len(line) <= MAX_LINE_LENGTH else f"{line[:MAX_LINE_LENGTH]}[…]" for line in lines
    )
    half = MAX_DETAIL_LENGTH // 2
    return detail if len(detail) <= MAX_DETAIL_LENGTH else f"{detail[:half]}\n[…]\n{detail[-half:]}"


def _clean(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _last_lines(lines: Iterable[str]) -> str:
    """Returns the last lines without C++ backtraces, whose frames would push out the error's own words."""
    return "\n".join(
        [line for line in lines if line.strip() and not line.startswith("frame #")][-TAIL_LINES:]
    )


def _without_source_path(words: str) -> str:
    """Drops the start of a message such as "[enforce fail at /the/build/machine/pair.cc:456] op.preamble…"."""
    return words.partition("] ")[2] if words.startswith("[enforce fail at ") else words
