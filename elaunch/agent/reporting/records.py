"""The formats of the event log and result.json. New fields need defaults; any other change needs a new version.

They are apart from the rendezvous records, which may change from release to release. Times are seconds since the
epoch, on the clock of the node that wrote them. `Alive` and `AgentEnded` also have a field for each status that a
feature declares.
"""

import os
from typing import Annotated, Any

import psutil
from msgspec import Meta, Struct

FORMAT_VERSION = 1

RESULT_FILE = "result.json"
EVENTS_FOLDER = "events"
ROLES_FOLDER = "roles"  # in the run's folder of a job of roles, as the log folder of its units
LOG_SUFFIX = ".jsonl"
LATEST_SUFFIX = ".latest.json"  # one `Alive` record, replaced in place so that a long job's log stays short
ALIVE_EVERY_S = 10.0

Time = Annotated[float, Meta(ge=0, le=1e11)]
Seconds = Time
Step = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class Failure(Struct):
    rank: int
    node_id: str
    node: str
    pid: int
    exitcode: int
    time: Time
    summary: str
    detail: str = ""
    uncertain: bool = False
    role: str = ""  # only in the verdict of a job of roles


class SectionTotal(Struct):
    calls: Annotated[int, Meta(ge=1, le=2**63 - 1)]
    total_s: Seconds
    longest_s: Seconds


class Activity(Struct, omit_defaults=True):
    """What a node's workers have shown of their progress in one round."""

    first_beat_at: Time | None = None
    last_beat_at: Time | None = None
    early_step: tuple[Step, Time] | None = None  # the earliest step that the agent saw, and its time
    last_step: tuple[Step, Time] | None = None
    sections: dict[str, SectionTotal] = {}  # each of the worker that spent the most time in it


class Record(Struct, tag_field="event"):
    version: int
    time: Time


class AgentStarted(Record, tag="agent_started"):
    job_id: str
    run: str
    node: str
    node_id: str
    entrypoint: str
    max_restarts: int
    elaunch_version: str
    pid: int
    process: str  # see `process_mark`
    role: str = ""
    unit: str = ""  # only in a job of roles


class RoundStarted(Record, tag="round_started"):
    round: int
    sealed_at: Time
    nodes: int
    world_size: int
    first_rank: int
    workers: int
    warm: bool


class WorkersStopped(Record, tag="workers_stopped"):
    round: int
    outcome: str
    told_at: Time | None
    exited_at: Time
    activity: Activity
    failure: Failure | None = None


class RoundEnded(Record, tag="round_ended"):
    round: int
    reason: str
    detail: str
    charged: bool
    failure: Failure | None = None
    followed: str = ""
    stopped: str = ""


class Notice(Record, tag="notice"):
    name: str
    round: int | None
    metadata: dict[str, Any]


class Steps(Record, tag="steps"):
    """How long the first rank's steps have taken since the last such record."""

    round: int
    spans: list[
        tuple[Time, Time, Step, Seconds]
    ]  # the start, the end, the step reached, and the mean time of a step
    saves: list[Time] = []


class Alive(Record, tag="alive"):
    round: int | None
    activity: Activity


class AgentEnded(Record, tag="agent_ended"):
    verdict: str | None  # None: this node left without one
    status: int
    why: str


class Result(Struct):
    version: int
    job_id: str
    run: str
    verdict: str | None
    status: int
    why: str
    rounds: int
    restarts: int
    node: str  # the one that wrote it, to which the times apply
    started_at: Time
    ended_at: Time
    root_cause: Failure | None = None


def process_mark(pid: int) -> str:
    """Returns a text that is the same only for the same live process, or nothing if that cannot be known."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            place = f"{file.read().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return ""
    try:
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return f"{place}/{process.create_time() - psutil.boot_time():.2f}"
    except (psutil.Error, ValueError, OverflowError):
        pass
    return f"{place}/gone"
