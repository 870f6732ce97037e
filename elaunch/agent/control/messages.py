"""The requests of elaunchctl, each with its reply. New fields need defaults."""

from typing import Any, Literal

from msgspec import Raw, Struct

from elaunch.net.tree import Gap
from elaunch.rendezvous.protocol.records import Job, Node


class Identify(Struct, tag=True):
    """Asks a local agent for its `Identity`."""


class Identity(Struct):
    job_id: str
    coordinator: str
    node: Node
    pid: int
    command: str
    job: Job | None
    lacks_coordinator: bool = False


class ReadRecords(Struct, tag=True):
    """Asks a node for the job's `Records`."""


class Records(Struct):
    job: Job | None
    nodes: list[Node]
    problem: str = ""  # why these are only what one agent remembers
    lacks_coordinator: bool = False  # It is embedded, so no round goes on until it is back or has moved.
    problem_here: str = ""  # why elaunchctl had to get these from a member


class ListWorkers(Struct, tag=True):
    """Asks a node for its `Workers`, or for those of one of its units."""

    unit: str = ""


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
    """Asks for the `RoundEnd` of the node's `failed_round`, if it has one."""


class TakeStacks(Struct, tag=True):
    """Asks a node for a `NodeView` with its workers' stacks."""


class ReadOutput(Struct, tag=True):
    """Asks for a rank's `Output`. With `wait`, the reply comes when there is news, or after a while."""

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
    """Has a node ask for the round's end. The reply says whether it could."""

    round: int
    reason: Literal["restart", "pause", "stop"]
    who: str


class EndStandby(Struct, tag=True):
    """Has a node ask for the end of a hold or pause. The reply says whether it knows of one."""

    action: Literal["resume", "stop"]
    who: str


class Abandon(Struct, tag=True):
    """Has a node without a coordinator end the job on all that it reaches. The reply says whether it has none."""

    who: str


class Drain(Struct, tag=True):
    """Has a node leave the job. The reply is true."""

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
    argument: str = ""


class Amend(Struct, tag=True):
    """Has a node ask that the job go on from that round with these changes. The reply is `Amended`."""

    round: int
    who: str
    words: list[bytes]
    replaces: bool
    rollback: str


class Amended(Struct):
    id: str  # of the amendment; it is empty if the node is not at that round
    command: str


class Acted(Struct):
    succeeded: bool
    text: str


class ForUnit(Struct, tag=True):
    """Has a node of a job of roles pass a local request to the agent of one of its units."""

    unit: str
    request: Raw


NodeRequest = (
    ListWorkers
    | ReadRecords
    | RecallFailure
    | TakeStacks
    | ReadOutput
    | EndRound
    | EndStandby
    | Abandon
    | Drain
    | AskRound
    | Act
    | Amend
    | ForUnit
)


class ForNode(Struct, tag=True):
    """Wraps every request that comes over TCP. It names the node, since a port may pass to another agent."""

    node: str
    request: NodeRequest


class Relay(Struct, tag=True):
    """Has a local agent pass the request on, with the job's secret."""

    address: str
    port: int
    request: ForNode


CALL_TIMEOUT_S = 10.0
