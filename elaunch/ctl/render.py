"""Statuses and lists of jobs as people read them. Text from a job is never taken for markup."""

import textwrap
import time
from collections import Counter
from collections.abc import Iterable, Sequence

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from elaunch.agent.features import STATUSES
from elaunch.agent.types import describe_exit
from elaunch.ctl.console import abridged
from elaunch.ctl.status import FAILED_NODES, Document
from elaunch.rendezvous.protocol.policy.restarts import rank_ranges
from elaunch.text import count, duration, printable

DETAIL_LINES = 8

_NUMERIC = ("RANK", "PID", "CPU", "MEMORY", "STEP", "WORKERS", "ROUND")
_WORRYING = ("no answer", "unhealthy", "failed ", "stopped", "was killed")


def make_console() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 1000  # a pipe gets whole lines
    return console


def show(console: Console, renderable: RenderableType) -> None:
    with console.capture() as captured:
        console.print(renderable)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def status_view(status: Document) -> RenderableType:
    parts: list[RenderableType] = [_text(_headline(status), "bold")]
    if status["ending"]:
        parts.append(_text(f"the round is ending: {status['ending']}"))
    for name, kind in STATUSES.items():
        if status[name]:
            parts.append(_text(f"{name}: {kind(**status[name]).describe()}"))
    first_rank, rows = 0, []
    for node in status["nodes"]:
        last_rank = first_rank + node["workers"] - 1
        rows.append(_node_row(node, rank_ranges(range(first_rank, last_rank + 1)) or "-"))
        first_rank = last_rank + 1
    rows += [_node_row(node, "-") for node in status["spares"]]
    if rows:
        parts += ["", _table(("NODE", "ID", "ADDRESS", "RANKS", "STATE"), rows)]
    if status["roles"]:
        parts += [
            "",
            _table(("ROLE", "RESTART", "STATE", "RESTARTS LEFT", "NODES"), map(_role_row, status["roles"])),
        ]
    if status["workers"]:
        headings: tuple[str, ...] = ("RANK", "NODE", "PID", "STATE", "CPU", "MEMORY", "STEP", "LAST PROGRESS")
        rows = list(map(_worker_row, status["workers"]))
        if status["roles"]:
            headings = ("UNIT", *headings)
            rows = [[worker["unit"], *row] for worker, row in zip(status["workers"], rows, strict=True)]
        parts += ["", _table(headings, rows)]
    if summaries := [node["summary"] for check in FAILED_NODES for node in status[check]]:
        parts += ["", _text("\n".join(abridged(summaries)), "yellow")]
    end, failure = status["last_end"], status["last_failure"]
    if end and not (failure and failure["round"] == end["round"]):
        parts += ["", _text(f"round {end['round']} ended: {end['detail']}")]
    if failure:
        parts += ["", _text(_failure_text(failure))]
    if problems := status["problems"]:
        parts += ["", _text("\n".join(abridged(problems)), "yellow")]
    return Group(*parts)


def jobs_view(jobs: Sequence[Document]) -> RenderableType:
    keys = ("job_id", "phase", "round", "world_size")
    rows = [
        [
            *("-" if job[key] is None else str(job[key]) for key in keys),
            ",".join(map(str, job["pids"])),
            job["command"],
        ]
        for job in jobs
    ]
    return _table(("JOB", "PHASE", "ROUND", "WORKERS", "AGENT PID", "COMMAND"), rows)


def _headline(status: Document) -> str:
    job, low, high = f"job {status['job_id']}", status["min_nodes"], status["max_nodes"]
    if verdict := status["verdict"]:
        why = f": {verdict['why']}" if verdict["why"] else ""
        return f"{job} {verdict['outcome']} in round {status['round']} with status {verdict['status']}{why}"
    if status["lacks_coordinator"]:
        answering = sum(node["state"] != "no answer" for node in status["nodes"])
        nodes = f"; {answering} of the {len(status['nodes'])} nodes of round {status['round']} answer"
        return (
            f"{job} has no coordinator, and waits for it to return or move{nodes if status['nodes'] else ''}"
        )
    if standby := status["standby"]:
        until = (
            time.strftime(" until about %F %T", time.localtime(standby["until"])) if standby["until"] else ""
        )
        return (
            f"{job} is {standby['state']} on {count(len(status['spares']), 'node')}{until}: {standby['why']}"
        )
    if status["roles"]:
        size = f"{count(status['world_size'], 'worker')} on {count(len(status['nodes']), 'node')}"
        return f"{job}: {count(len(status['roles']), 'role')}, {size}"
    wanted = str(low) if low == high else f"{low} to {high}"
    if sizes := status["allowed_sizes"]:
        wanted = " or ".join(map(str, sizes))
    if status["nodes"]:
        size = f"{count(status['world_size'], 'worker')} on {count(len(status['nodes']), 'node')}"
        text = f"{job}: round {status['round']} {status['phase']}, {size}"
        if low != high:
            refused = " and ".join(map(str, status["refused_sizes"]))
            text += f" (of {wanted}; the script refused {refused})" if refused else f" (of {wanted})"
        if status["spares"]:
            text += f", {count(len(status['spares']), 'spare')}"
    else:
        text = f"{job}: forming a round, with {len(status['spares'])} of {wanted} nodes"
    if status["restarts_left"] is not None:
        text += f", {status['restarts_left']} of {status['max_restarts']} restarts left"
    return text


def _failure_text(failure: Document) -> str:
    lines = failure["detail"].splitlines()
    if len(lines) > DETAIL_LINES:  # a traceback ends with what matters, and stacks begin with it
        is_stacks = lines[0].startswith("rank")
        lines = [*lines[:DETAIL_LINES], "…"] if is_stacks else ["…", *lines[-DETAIL_LINES:]]
    when = time.strftime("%F %T", time.localtime(failure["timestamp"]))
    title = f"last failure, in round {failure['round']} at {when}: "
    title += f"rank {failure['rank']} on {failure['host']} {failure['summary']}"
    return f"{title}\n{textwrap.indent(chr(10).join(lines), '    ')}".rstrip()


def _node_row(node: Document, ranks: str) -> list[str]:
    state = f"{node['state']}, hosts the coordinator" if node["hosts_coordinator"] else node["state"]
    return [node["name"], node["id"], node["address"] or "-", ranks, state]


def _role_row(role: Document) -> list[str]:
    states = Counter(unit["state"] for unit in role["units"])
    is_one = role["restart"] != "worker" and role["replicas"] is None
    nodes = dict.fromkeys(seat["node"] for unit in role["units"] for seat in unit["nodes"])
    return [
        role["name"] + (" (service)" if role["service"] else ""),
        "replica" if role["replicas"] is not None and role["restart"] == "role" else role["restart"],
        ", ".join(state if is_one else f"{number} {state}" for state, number in states.items()) or "none",
        f"{role['restarts_left']} of {role['max_restarts']}",
        ", ".join(abridged(list(nodes))) or "-",
    ]


def _worker_row(worker: Document) -> list[str]:
    cpu, memory, age_s = worker["cpu_percent"], worker["memory_bytes"], worker["progress_age_s"]
    progress = "none yet" if age_s is None else f"{duration(age_s)} ago"
    return [
        str(worker["rank"]),
        worker["node"],
        str(worker["pid"] or "-"),
        worker["state"] if worker["exitcode"] is None else describe_exit(worker["exitcode"]),
        "-" if cpu is None else f"{cpu:.0f}%",
        "-" if memory is None else _memory(memory),
        "-" if worker["step"] is None else str(worker["step"]),
        progress + (f", in {worker['section']}" if worker["section"] else ""),
    ]


def _memory(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.0f} MiB"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right" if heading in _NUMERIC else "left", overflow="fold")
    for row in rows:
        table.add_row(*(_text(cell, "red" if cell.startswith(_WORRYING) else "") for cell in row))
    return table


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
