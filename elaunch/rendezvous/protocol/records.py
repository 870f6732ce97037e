"""What agents store at the coordinator. New fields need defaults; any other change needs a new version."""

from typing import Any, Literal

from msgspec import Struct, field

from elaunch.endpoints import Endpoint

FORMAT_VERSION = 3
FIRST_RELEASE = "0.1.0"  # which wrote formats 1 and 2, and did not name itself in them

Phase = Literal["forming", "running", "ending", "done"]
Reason = Literal["failure", "lost", "leave", "grow", "restart", "pause", "stop", "time_limit"]
Outcome = Literal["succeeded", "failed", "stopped", "fenced"]


class Record(Struct, frozen=True, omit_defaults=True):
    pass


class Size(Struct, frozen=True, array_like=True):
    """What every node of a job must agree on."""

    min_nodes: int
    max_nodes: int
    unit: int = 1
    allowed: tuple[int, ...] = ()  # If --nnodes lists the sizes, they are here, from the smallest up.

    def fit(self, nodes: int) -> int:
        """Returns the size of the largest round that so many nodes can form, or 0."""
        if self.allowed:
            return max((size for size in self.allowed if size <= nodes), default=0)
        size = min(nodes, self.max_nodes) // self.unit * self.unit
        return size if size >= self.min_nodes else 0

    @property
    def smallest(self) -> int:
        return -(-self.min_nodes // self.unit) * self.unit

    def __str__(self) -> str:
        listed = ",".join(map(str, self.allowed))
        nodes = f"--nnodes {listed or f'{self.min_nodes}:{self.max_nodes}'}"
        return nodes if self.unit == 1 else f"{nodes} --node-unit {self.unit}"


class Budget(Record, frozen=True):
    """Which failures a job survives. The node that starts a run sets it for all."""

    max_restarts: int = 0
    window_s: float | None = None
    fatal_exit_codes: tuple[int, ...] = ()
    hold_s: float | None = None  # how long a job that would fail keeps its nodes


class Failure(Record, frozen=True):
    """One worker's own failure."""

    rank: int
    local_rank: int
    node: str
    host: str
    pid: int
    exitcode: int  # negative: a signal
    timestamp: float  # seconds since the epoch, on that node
    summary: str  # completes "rank 3 on host …"
    detail: str = ""  # a traceback, a stack or the tail of stderr
    error_file: str = ""
    follower: bool = False  # it only says that a peer went away
    fatal: bool = False  # no restart can mend it
    warm: bool = False
    uncertain: bool = False  # another rank may be the cause, so it counts against no node
    broken_link: bool = False  # a connection of its own broke, which another rank's own failure would explain
    # These two are set when a job of roles ends. Its rank is -1 if no worker is to blame.
    role: str = ""
    why: str = ""

    @property
    def status(self) -> int:
        return 128 - self.exitcode if self.exitcode < 0 else self.exitcode or 1


class Report(Record, frozen=True):
    """How a round ended on one node."""

    outcome: Outcome
    failure: Failure | None = None  # the likeliest cause among this node's
    failed_ranks: tuple[int, ...] = ()
    stopped_ranks: tuple[int, ...] = ()
    progressed: bool = False  # a worker sent a heartbeat or saved a checkpoint
    stepped: bool = False  # the same, but from the second heartbeat on, since the first may precede a step


class Amendment(Record, frozen=True):
    """Holds all that operators have changed about the job. The protocol only carries it to the next rounds."""

    id: str
    arguments: bytes = b""
    rollback: str = ""


class Alarm(Record, frozen=True):
    """A member's request to end the round."""

    reason: Reason
    detail: str
    amendment: Amendment | None = None


class Order(Record, frozen=True):
    """An operator's order to the job that stands by after this round."""

    run: int
    round: int
    action: Literal["resume", "stop"]
    detail: str
    amendment: Amendment | None = None


class Node(Record, frozen=True):
    """One agent, under its own lease."""

    version: int
    id: str
    name: str
    size: Size
    workers: int
    role: str
    token_mark: str = ""
    node_rank: int | None = None
    hosts_coordinator: bool = False
    address: str = ""
    peer_port: int = 0
    master_port: int = 0  # this and the next are on offer for the next round
    store_port: int = 0
    lease: int = 0
    lease_ttl_s: int = 0
    run: int | None = None
    free: bool = False  # it has no workers, and no promise to keep
    healthy: bool = True
    resting: bool = False  # it failed a health check not long ago
    leaving: bool = False
    out_of_time: bool = False  # its --time-limit is near, which ends the job
    sees_restart_file: bool = False
    order: Order | None = None
    gate: str = ""  # the flag of its `Gate`
    gate_result: Any = None  # of its last check
    round: int = -1  # the round that the fields below speak of
    group_rank: int | None = None
    alarm: Alarm | None = None
    stop_calls: int | None = None  # the most calls of should_stop() that any of its workers has begun
    report: Report | None = None
    release: str = FIRST_RELEASE


class Member(Struct, frozen=True, array_like=True, gc=False):
    """A node as a round lists it."""

    id: str
    name: str
    address: str
    peer_port: int
    workers: int
    role: str

    @classmethod
    def of(cls, node: Node) -> "Member":
        return cls(node.id, node.name, node.address, node.peer_port, node.workers, node.role)


class Placement(Struct, frozen=True, array_like=True, gc=False):
    """All that one member needs to know of a round's members."""

    member: Member
    rank: int  # its group rank
    first_worker: int  # the global rank of its first worker
    first_in_role: int
    role_size: int  # in workers
    neighbours: tuple[tuple[int, Member], ...]  # its parent and children in the tree, with their ranks


class Page(Record, frozen=True):
    """The placements of those members of a large round whose ids fall on this page."""

    version: int
    roster: int
    placements: tuple[Placement, ...]


class Roster(Record, frozen=True):
    """Stands for the members of a large round, which are in pages."""

    id: int
    area: int  # 0 or 1: the next round's pages are written to the other, while these are still needed
    pages: int
    nodes: int
    world_size: int
    sample: tuple[Member, ...]  # a few from all over the round, beginning with group rank 0


def peer_endpoint(node: Member | Node) -> Endpoint:
    """Returns where the node's agent answers other agents."""
    return Endpoint(node.address, node.peer_port)


class Ending(Record, frozen=True):
    reason: Reason
    detail: str
    at_s: float
    polite: bool = False  # every worker is well, so scripts may finish a step and save
    stop_at_call: int | None = None


class RoundEnd(Record, frozen=True):
    round: int
    reason: Reason
    detail: str
    charged: bool = False
    failure: Failure | None = None
    followed: str = ""  # ranks, as "0-3, 7"
    stopped: str = ""
    refused: bool = False  # the failure is put down to the round's size


class Verdict(Record, frozen=True):
    outcome: Literal["succeeded", "failed", "stopped"]
    status: int
    why: str = ""


class Standby(Record, frozen=True):
    """The job keeps its nodes and starts no round: it is held after a failure, or paused."""

    why: str
    verdict: Verdict | None = None  # the failure that is held
    until_s: float = 0.0  # when that becomes the job's verdict
    absent: int = 0  # how many of the last round's members are gone
    absent_names: str = ""

    @property
    def state(self) -> str:
        return "held" if self.verdict else "paused"


class Strike(Struct, frozen=True, array_like=True):
    count: int
    out_until_s: float


class RestartHistory(Record, frozen=True):
    restarts: int = 0
    charged_at_s: tuple[float, ...] = ()  # only under a restart window
    quick_failures: int = 0
    not_before_s: float = 0.0
    blamed: dict[str, Strike] = {}  # by node id
    flapping: dict[str, Strike] = {}  # by node name, which outlasts an agent
    forgiven: int = 0  # the restarts from before the last resume, which the budget leaves out
    # Only under --hold-on-failure.
    shows_progress: bool = False  # some round has made progress, so its lack means something
    repeated_error: int = 0  # a fingerprint
    repeats: int = 0


class SizeHistory(Record, frozen=True):
    """What this run has shown about sizes, which are numbers of nodes. The latest is last in each tuple."""

    worked: tuple[int, ...] = ()  # the script made steps, or ran for long
    ran: tuple[int, ...] = ()  # a round ended without refusing the size
    refused: dict[int, Strike] = {}
    shows_steps: bool = False  # some round has made steps, so their lack means something


class Job(Record, frozen=True):
    """The one record of a run's state, under the lease whose id is `run`.

    Times are on the job's clock, which each writer carries forward by its own elapsed time.
    """

    version: int
    run: int
    size: Size
    budget: Budget
    token_mark: str = ""  # tells secrets apart, and is too short to stand in for one
    replaces_run: int | None = None
    serial: int = 0
    decided_by: str = ""  # the lead that wrote this version
    restores: int = 0  # how often a node has written the record back to a coordinator that had lost it
    clock_s: float = 0.0
    hold_until_s: float = 0.0  # a restored record waits for nodes that may know a later one
    # If the hold is for a move, these are the members whose workers were gone by then.
    vacated: tuple[str, ...] | None = None
    phase: Phase = "forming"
    round: int = -1
    started_at_s: float = 0.0
    # While a round forms, these three still describe the last one. Only one of the first two is set.
    listed: tuple[Member, ...] = field(default=(), name="members")  # a small round's members, by group rank
    roster: Roster | None = None
    lease_ttl_s: int = 0  # the longest among the members
    master_port: int = 0
    store_port: int = 0
    ending: Ending | None = None
    last_end: RoundEnd | None = None
    ledger: RestartHistory = RestartHistory()
    sizes: SizeHistory = SizeHistory()
    has_restart_file: bool = False  # some node saw the file of --restart-file when the round was sealed
    amendment: Amendment | None = None
    standby: Standby | None = None  # only while forming
    verdict: Verdict | None = None
    gate: str = ""  # the flag of every node's `Gate`
    bad_nodes: dict[str, Any] = {}  # by node id, what the gate holds against the first few that did not pass
    release: str = FIRST_RELEASE  # of elaunch, on every node of the run

    @property
    def node_count(self) -> int:
        return self.roster.nodes if self.roster else len(self.listed)

    @property
    def world_size(self) -> int:
        return self.roster.world_size if self.roster else sum(member.workers for member in self.listed)

    @property
    def first_member(self) -> Member:
        return self.some_members[0]

    @property
    def some_members(self) -> tuple[Member, ...]:
        """A few of the members, for a node that needs any. In a small round they are all."""
        return self.roster.sample if self.roster else self.listed

    def restarts_left(self, at_s: float) -> int:
        window_s = self.budget.window_s
        recent = (when_s for when_s in self.ledger.charged_at_s if when_s > at_s - (window_s or 0))
        spent = self.ledger.restarts - self.ledger.forgiven if window_s is None else len(list(recent))
        return max(0, self.budget.max_restarts - spent)


class Lead(Record, frozen=True):
    """The node that watches the others and writes the job record, under its own lease."""

    version: int
    node: str
    run: int | None = None
    joined: int = 0
    release: str = FIRST_RELEASE


class Suspicion(Record, frozen=True):
    """A member's claim that a neighbour's connection was reset and its port refuses."""

    version: int
    node: str
    run: int
    round: int
    state: Literal["open", "refuted", "upheld"] = "open"
