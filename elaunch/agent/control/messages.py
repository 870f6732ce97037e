"""The requests of elaunchctl, each with its reply. New fields need defaults."""

from typing import Any, Literal

from msgspec import Raw, Struct

from elaunch.net.tree import Gap
from elaunch.rendezvous.protocol.records import Job, Node


class Identify(Struct, tag=True):
    """Local only. The reply is an `Identity`."""


class Identity(Struct):
    job_id: str
    coordinator: str
    node: Node
    pid: int
    command: str
    job: Job | None


class ReadRecords(Struct, tag=True):
    """Local only. The reply is `Records`."""


class Records(Struct):
    job: Job | None
    nodes: list[Node]
    problem: str = ""  # why these are only what one agent remembers


class ListWorkers(Struct, tag=True):
    """The reply is `Workers`."""


class WorkerStatus(Struct):
    rank: int
    local_rank: int
    pid: int | None
    state: Literal["running", "stopped", "exited"]
    exitcode: int | None
    cpu_percent: float | None
    memory_bytes: int | None
    progress_age_s: float | None
    step: int | None
    section: str | None


class Workers(Struct):
    round: int = -1
    restarts_left: int | None = None
    workers: list[WorkerStatus] = []
    failed_round: int = -1  # the last that this node saw fail
    statuses: dict[str, Any] = {}  # those of the features


class RecallFailure(Struct, tag=True):
    """The reply is the `RoundEnd` of that round, or nothing."""


class TakeStacks(Struct, tag=True):
    """The reply is a `NodeView`."""


class ReadOutput(Struct, tag=True):
    """The reply is `Output`. With `wait`, it comes when there is news, or after a while."""

    round: int
    rank: int
    after_bytes: int = 0
    wait: bool = False


class Output(Struct):
    chunks: list[tuple[Literal[1, 2], bytes]]  # 1 is stdout
    end_bytes: int
    skipped_bytes: int
    ended: bool


class EndRound(Struct, tag=True):
    """The reply says whether this node could ask for that."""

    round: int
    reason: Literal["restart", "pause", "stop"]
    who: str


class EndStandby(Struct, tag=True):
    """The reply says whether this node knows the job to be held or paused."""

    action: Literal["resume", "stop"]
    who: str


class Drain(Struct, tag=True):
    """The reply is true."""

    who: str


class AskRound(Struct, tag=True):
    """Passes a request to the round's members, through their tree. The reply is `RoundReplies`."""

    request: ListWorkers | TakeStacks


class RoundReplies(Struct):
    by_node: dict[str, Raw] = {}  # nodes beyond a gap, and those whose replies did not fit, are missing
    gaps: list[Gap] = []


class Act(Struct, tag=True):
    """Asks for a feature's action. The reply is `Acted`, or nothing after a while: then send the same again."""

    name: str
    ticket: str


class Acted(Struct):
    succeeded: bool
    text: str


NodeRequest = (
    ListWorkers | RecallFailure | TakeStacks | ReadOutput | EndRound | EndStandby | Drain | AskRound | Act
)


class ForNode(Struct, tag=True):
    """All that is served over TCP. A port may have passed to another agent, so the node is named."""

    node: str
    request: NodeRequest


class Relay(Struct, tag=True):
    """Local only: pass the request on, with the job's secret."""

    address: str
    port: int
    request: ForNode


CALL_TIMEOUT_S = 10.0
