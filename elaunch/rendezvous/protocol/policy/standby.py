"""When a job keeps its nodes without running workers, and how it goes on or ends from there."""

import os
import re
import zlib
from collections.abc import Sequence

from msgspec.structs import replace

from elaunch.rendezvous.protocol.keys.census import Census
from elaunch.rendezvous.protocol.messages import Turn
from elaunch.rendezvous.protocol.policy.restarts import STOPPED_STATUS, name_nodes
from elaunch.rendezvous.protocol.records import (
    Alarm,
    Ending,
    Failure,
    Job,
    Node,
    Order,
    RestartHistory,
    Standby,
    Verdict,
)

REPEATS_BEFORE_HOLD = 3
EARLY_FAILURE_S = 60.0  # for a script that never shows progress


def stand_by_if_due(ended: Job, judged: Job, reporters: Sequence[Node]) -> Job:
    """Holds or pauses the job that `judge` made of `ended`. A held failure costs no restart until it is resumed."""
    assert ended.ending and judged.last_end
    hold_s, end, verdict = ended.budget.hold_s, judged.last_end, judged.verdict
    if hold_s is not None:
        judged = replace(judged, ledger=_count_repeats(ended, judged, reporters))
        if not verdict and end.failure and judged.ledger.repeats >= REPEATS_BEFORE_HOLD:
            why = f"the same error ended {REPEATS_BEFORE_HOLD} rounds in a row before they made progress"
            verdict = Verdict("failed", end.failure.status, why)
        if verdict and verdict.outcome == "failed":
            return replace(
                judged,
                phase="forming",
                verdict=None,
                last_end=replace(end, charged=False),
                ledger=replace(judged.ledger, restarts=ended.ledger.restarts),
                standby=Standby(verdict.why, verdict, ended.clock_s + hold_s),
            )
    requests: list[Ending | Alarm] = [ended.ending, *(node.alarm for node in reporters if node.alarm)]
    pause = next((request for request in requests if request.reason == "pause"), None)
    return replace(judged, standby=Standby(pause.detail)) if pause and not verdict else judged


def leave_standby(turn: Turn, job: Job, orders: Sequence[Order]) -> Job | None:
    """Returns the job once it is resumed or ended, or None while it stays as it is."""
    standby = job.standby
    assert standby
    if stop := next((order for order in orders if order.action == "stop"), None):
        return _end(job, Verdict("stopped", STOPPED_STATUS, stop.detail))
    if orders:
        ledger = _fresh_budget(job.ledger) if standby.verdict else job.ledger
        # The operator may have changed the script, so every size is open again.
        sizes = replace(job.sizes, refused={})
        amendment = next((order.amendment for order in orders if order.amendment), job.amendment)
        return replace(job, standby=None, ledger=ledger, sizes=sizes, amendment=amendment)
    if standby.verdict and turn.wait_until(turn.now + standby.until_s - job.clock_s):
        return _end(job, standby.verdict)
    return None


def note_absences(job: Job, census: Census) -> Job | None:
    """Records the members that have gone while the job stands by, or returns None if the record is right."""
    standby = job.standby
    if not standby or standby.absent == len(census.members) - len(census.live):
        return None
    absent = [member for member in census.members if member.id not in census.live]
    return replace(job, standby=replace(standby, absent=len(absent), absent_names=name_nodes(absent)))


def end_at_time_limit(job: Job, detail: str) -> Job:
    """Ends a job that has no round, because its time is up."""
    return _end(job, Verdict("stopped", os.EX_TEMPFAIL, detail))


def _end(job: Job, verdict: Verdict) -> Job:
    """Ends the job. A failure that was held stays the verdict, so that no scheduler takes the job for sound."""
    held = job.standby.verdict if job.standby else None
    return replace(job, phase="done", standby=None, verdict=held or verdict)


def _fresh_budget(ledger: RestartHistory) -> RestartHistory:
    """Forgives all restarts. The count goes on rising, since scripts read it as TORCHELASTIC_RESTART_COUNT."""
    restarts = ledger.restarts + 1
    return RestartHistory(
        restarts, forgiven=restarts, flapping=ledger.flapping, shows_progress=ledger.shows_progress
    )


def _count_repeats(ended: Job, judged: Job, reporters: Sequence[Node]) -> RestartHistory:
    assert ended.ending and judged.last_end
    ledger, failure = judged.ledger, judged.last_end.failure
    progressed = any(node.report and node.report.progressed for node in reporters)
    shows_progress = ledger.shows_progress or progressed
    lasted_s = ended.ending.at_s - ended.started_at_s
    early = not progressed if shows_progress else lasted_s < EARLY_FAILURE_S
    if not failure or not early or judged.last_end.refused:
        return replace(ledger, shows_progress=shows_progress, repeated_error=0, repeats=0)
    error = _fingerprint(failure)
    repeats = ledger.repeats + 1 if error == ledger.repeated_error else 1
    return replace(ledger, shows_progress=shows_progress, repeated_error=error, repeats=repeats)


def _fingerprint(failure: Failure) -> int:
    """Hashes a failure without its numbers, since addresses, ports and sizes differ between rounds."""
    text = re.sub(r"0x[0-9a-fA-F]+|\d+", "", failure.summary)
    return zlib.crc32(f"{failure.exitcode} {text}".encode(errors="replace"))
