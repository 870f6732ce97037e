"""Builds a run's history from its files."""

import bisect
import itertools
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from elaunch.agent.features import FEATURES, STATUSES
from elaunch.agent.reporting import records
from elaunch.agent.status import Status
from elaunch.report.history import History, Incident, Mark, NodeRow, Period, Round, Use, seconds_by_use
from elaunch.report.reading import NodeLog, RunFiles, read_earlier_runs, read_run, read_units
from elaunch.report.rounds import RoundRecords, divide, gather

SILENT_AFTER_S = 6 * records.ALIVE_EVERY_S  # NFS may hide a new file for half of this

_NOTICES = {name: kind for feature in FEATURES for name, kind in feature.notices.items()}


def read_history(places: Sequence[Path], run: str | None = None) -> History:
    files = read_run(places, run)
    history = _history_of(files)
    history.units = [_history_of(unit) for unit in read_units(files)]
    if history.units:  # The job's own rounds had no workers.
        history.rounds, history.periods, history.notes = [], [], files.notes
    elif training := _training_of(history.statuses.values()):
        earlier = read_earlier_runs(places, files, lambda log: _training_in(log) == training)
        history.earlier_runs = [_history_of(run) for run in earlier]
    return history


def _training_in(log: NodeLog) -> str | None:
    return _training_of(_last_status([log], name) for name in STATUSES)


def _training_of(statuses: Iterable[Status | None]) -> str | None:
    return next(filter(None, (status.training() for status in statuses if status)), None)


def _history_of(files: RunFiles) -> History:
    rounds = gather(files.logs)
    history = _outline(files)
    history.has_heartbeats = any(recorded.times("first_beat_at") for recorded in rounds.values())
    _account(history, rounds, {log.agent.node_id: log for log in files.logs})
    _price_restarts(history, rounds)
    if history.state == "failed" and history.rounds and not history.root_cause:
        history.root_cause = history.rounds[-1].failure
    history.incidents = _once(incident for log in files.logs for incident in _incidents(log))
    history.statuses = {name: _last_status(files.logs, name) for name in STATUSES}
    history.node_rows = _node_rows(history, files.logs, rounds)
    history.notes = [*_caveats(history, files.logs, rounds), *files.notes]
    return history


def _outline(files: RunFiles) -> History:
    logs, result = files.logs, files.result
    history = History(files.job_id, files.run, "unfinished", 0, 0)
    if result:
        history.start, history.end, history.root_cause = result.started_at, result.ended_at, result.root_cause
    if logs:
        history.start = min(log.at(log.agent.time) for log in logs)
        history.end = max(log.at(log.last_sign) for log in logs)
        agent = logs[0].agent
        history.entrypoint, history.role, history.unit = agent.entrypoint, agent.role, agent.unit
    endings = sorted(((log.at(log.ended.time), log.ended) for log in logs if log.ended), key=lambda e: e[0])
    last_word: records.AgentEnded | records.Result | None = result
    if decided := next((ending for ending in endings if ending[1].verdict), None):
        history.end, last_word = decided
    elif not (result and result.verdict):
        if any(map(_is_alive, logs)):
            history.state, last_word = "running", None
        elif endings and endings[-1][0] >= history.end:
            last_word = endings[-1][1]
        elif logs:
            history.state, last_word = "killed", None
    if last_word:
        history.state = last_word.verdict or "unfinished"
        history.status, history.why = last_word.status, last_word.why
    history.end = max(history.start, history.end)
    return history


def _is_alive(log: NodeLog) -> bool:
    if log.ended:
        return False
    then, now = log.agent.process, records.process_mark(log.agent.pid)
    if then and then.rpartition("/")[0] == now.rpartition("/")[0]:  # it ran on this very machine
        return then == now
    return time.time() - log.at(log.last_sign) < SILENT_AFTER_S


def _account(history: History, rounds: dict[int, RoundRecords], logs: dict[str, NodeLog]) -> None:
    def spend(use: Use, until: float) -> list[Period]:
        since = history.periods[-1].end if history.periods else history.start
        until = min(until, history.end)
        periods = [Period(use, since, until)] if until > since else []
        history.periods += periods
        return periods

    previous, followed, best_step = -1, True, None
    next_starts = [*(recorded.sealed_at for recorded in rounds.values()), history.end][1:]
    for (number, recorded), next_start in zip(rounds.items(), next_starts, strict=False):
        spend(Use.WAITING if followed and number == previous + 1 else Use.UNSEEN, recorded.sealed_at)
        started, failure = recorded.parts[0].started, recorded.failure
        round = Round(number, started.nodes, started.world_size, recorded.sealed_at)
        round.ending, round.failure, round.end = recorded.ending, failure, min(recorded.over_at, next_start)
        for use, until in divide(recorded, _failed_at(round, logs), history.has_heartbeats, best_step):
            round.periods += spend(use, min(until, next_start))
            if use is Use.STALLED:
                round.interrupted_at = min(until, round.end)
        round.steps, round.saves, round.sections = (
            recorded.step_spans(),
            recorded.saves(),
            recorded.sections(),
        )
        history.rounds.append(round)
        previous, followed = number, any(part.stopped for part in recorded.parts)
        for step, _ in recorded.steps("last_step"):
            best_step = step if best_step is None else max(best_step, step)
    spend(_last_use(history, list(logs.values()), previous, followed), history.end)


def _failed_at(round: Round, logs: dict[str, NodeLog]) -> float | None:
    """Returns when the round failed, or for a hang when progress ended.

    It ignores a time before the round, which comes from a clock that could not be corrected.
    """
    if (failure := round.failure) is None:
        return None
    at = logs[failure.node_id].at(failure.time) if failure.node_id in logs else failure.time
    return at if at >= round.start else None


def _last_use(history: History, logs: list[NodeLog], last_round: int, followed: bool) -> Use:
    """Returns the use of the time after the last round that the logs cover."""
    later = any(ending.round > last_round for log in logs for ending in log.of(records.RoundEnded))
    ending = history.rounds[-1].ending if history.rounds else None
    finished_elsewhere = history.state == "succeeded" and (ending or not history.rounds)
    if not logs or later or finished_elsewhere or not followed:
        return Use.UNSEEN
    return Use.WAITING if not history.rounds or _goes_on(history) else Use.STOPPING


def _goes_on(history: History) -> bool:
    """Returns whether a restart was due after the last round. None is if all nodes are signalled, as by scancel."""
    ending = history.rounds[-1].ending
    if ending is None or history.state in ("failed", "stopped"):
        return False
    return not (history.state == "unfinished" and ending.reason == "leave")


def _price_restarts(history: History, rounds: dict[int, RoundRecords]) -> None:
    """Sets each restart's cost, from the end of one round's progress to the next round's first new progress."""
    waits = [period for period in history.periods if period.use is Use.WAITING]
    wait_ends = [period.end for period in waits]
    for round, after in itertools.zip_longest(history.rounds, history.rounds[1:]):
        if after is None and not _goes_on(history):
            continue
        periods = [period for period in round.periods if period.use in (Use.STALLED, Use.STOPPING)]
        until = after.start if after else history.end
        periods += waits[bisect.bisect(wait_ends, round.start) : bisect.bisect(wait_ends, until)]
        if after and after.number == round.number + 1:
            periods += [period for period in after.periods if period.use in (Use.STARTING, Use.REPEATING)]
            made_no_steps = not any(period.use is Use.PRODUCTIVE for period in after.periods)
            has_steps = made_no_steps or bool(rounds[after.number].steps("last_step"))
            round.cost_is_complete = history.has_heartbeats and has_steps
        round.cost = {use: time_s for use, time_s in seconds_by_use(periods).items() if time_s}


def _last_status(logs: Sequence[NodeLog], name: str) -> Status | None:
    """Returns the last word of the nodes that were in the latest round, since a spare's is out of date."""
    known: dict[tuple[int, float], Status] = {}
    for log in logs:
        round = max((started.round for started in log.of(records.RoundStarted)), default=-1)
        for record in log.records:
            if status := getattr(record, name, None):
                known[round, log.at(record.time)] = status
    return known[max(known)] if known else None


def _incidents(log: NodeLog) -> list[Incident]:
    incidents = []
    for record in log.of(records.Notice):
        kind = record.name.removeprefix("elaunch.")
        if _NOTICES.get(kind) == "routine":
            continue
        facts = {key: str(value) for key, value in record.metadata.items() if value not in (None, "")}
        saved = "stacks_file" in facts and f"The stacks of all threads are in {facts['stacks_file']}"
        detail = "\n\n".join(filter(None, (facts.get("stacks"), saved or "")))
        summary = facts.get("summary") or ", ".join(
            f"{k} {text}" for k, text in facts.items() if "\n" not in text
        )
        at, about = log.at(record.time), facts.get("host", "")
        incidents.append(Incident(kind, at, record.round, log.agent.node, about, summary, detail))
    return incidents


def _once(incidents: Iterable[Incident]) -> list[Incident]:
    """Orders the incidents by time, and keeps only the first of those that every node writes down."""
    firsts: dict[object, Incident] = {}
    for place, incident in enumerate(sorted(incidents, key=lambda incident: incident.time)):
        firsts.setdefault(incident.summary if _NOTICES.get(incident.kind) == "shared" else place, incident)
    return list(firsts.values())


def _node_rows(history: History, logs: Sequence[NodeLog], rounds: dict[int, RoundRecords]) -> list[NodeRow]:
    by_name: dict[str, list[NodeRow]] = {}
    by_id: dict[str, NodeRow] = {}
    for log in sorted(logs, key=lambda log: log.at(log.agent.time)):
        name, start = log.agent.node, log.at(log.agent.time)
        end = max(start, min(history.end, log.at(log.last_sign)))
        namesakes = by_name.setdefault(name, [])
        row = next((row for row in namesakes if row.end <= start), None)
        if row is None:
            namesakes.append(row := NodeRow(f"{name} ({len(namesakes) + 1})" if namesakes else name, end))
        row.end, by_id[log.agent.node_id] = end, row
        row.periods.append(Period(Use.WAITING, start, end))  # the rounds are drawn over it
        if log.ended and not log.ended.verdict:
            row.marks.append(Mark("left", end, f"left: {log.ended.why}"))
        elif not log.ended and not _is_alive(log):
            row.marks.append(Mark("lost", end, "its log ends here, without a last word"))
    for incident in history.incidents:
        if _NOTICES.get(incident.kind) != "failure":  # That is marked with its round.
            row = by_name[incident.about if incident.about in by_name else incident.node][0]
            row.marks.append(Mark("notice", incident.time, f"{incident.kind}: {incident.summary}"))
    for round in history.rounds:
        for part in rounds[round.number].parts:
            # A node that is still running has only not written its next sign of life yet.
            end = round.end if part.stopped is None and _is_alive(part.log) else part.end
            periods = (
                Period(period.use, period.start, min(period.end, end))
                for period in round.periods
                if period.start < end
            )
            by_id[part.log.agent.node_id].periods += periods
        if (failure := round.failure) and failure.node_id in by_id:
            text = f"round {round.number}: rank {failure.rank} {failure.summary}"
            by_id[failure.node_id].marks.append(Mark("failure", round.interrupted_at, text, round.number))
    return [row for name in sorted(by_name, key=_in_natural_order) for row in by_name[name]]


def _in_natural_order(name: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)


def _caveats(history: History, logs: Sequence[NodeLog], rounds: dict[int, RoundRecords]) -> list[str]:
    notes = []
    if not logs:
        notes.append("There is a result.json but no event log, so the time cannot be accounted for.")
    if history.rounds and not history.has_heartbeats:
        notes.append(
            "No heartbeats were seen, so goodput is an upper bound and each restart's cost a lower bound: the "
            "script's own start-up and repeated steps count as productive. Call elaunch.worker.heartbeat(step) to "
            "have them told apart."
        )
    partial = [round for round in history.rounds if len(rounds[round.number].parts) < round.nodes]
    if partial:
        round = partial[0]
        notes.append(
            f"Round {round.number} had {round.nodes} nodes, and there are logs of "
            f"{len(rounds[round.number].parts)}. Give every node's log folder to see them all."
        )
    if skewed := [log for log in logs if log.clock_offset_s]:
        worst = max(skewed, key=lambda log: abs(log.clock_offset_s))
        notes.append(
            f"The nodes' clocks seem to differ, that of {worst.agent.node} by {worst.clock_offset_s:+.1f} s. "
            "Times are corrected for that."
        )
    return notes
