"""The state of a job of roles, and the operations on it. None of it is stored, and all nodes run one release.

A unit is the workers that restart together: a role, a replica group or one worker. A seat is one node's share of a
unit, and has an agent of its own. Times are on the job's clock.
"""

from typing import Literal

from msgspec import Struct

from elaunch.rendezvous.protocol.records import Failure, Size, Verdict

Restart = Literal["worker", "role", "job"]

Words = tuple[bool, list[bytes]]  # whether they replace a script's arguments, and the words

MAX_UNITS = 4096  # to which one role can be scaled


class RoleSpec(Struct, frozen=True):
    name: str
    size: Size  # of the role, or of each replica group
    workers: int = 1  # on each node
    restart: Restart = "role"
    service: bool = False
    replicas: int = 0  # It is 0 for a role that has no replica groups.
    gpus: int | tuple[int, ...] | None = 0  # None means one for each worker, on a node that has any.
    shares_gpus: bool = False
    max_restarts: int = 0
    window_s: float | None = None
    needs: tuple[str, ...] = ()  # the roles whose addresses are in its command or variables

    @property
    def has_many_units(self) -> bool:
        return self.restart == "worker" or self.replicas > 0


class JobSpec(Struct, frozen=True):
    roles: tuple[RoleSpec, ...]
    min_nodes: int  # for the start
    max_nodes: int
    embedded: bool  # A unit of several nodes then has its coordinator at its site.
    patience_s: float  # for the nodes that a role lacks
    linger_s: float  # how long a node's units outlast its place in the job

    @property
    def may_restart(self) -> bool:
        """Returns whether a worker's failure can restart every role."""
        return any(role.restart == "job" and role.max_restarts for role in self.roles)


class NodeInfo(Struct, frozen=True):
    id: str
    name: str
    address: str
    gpus: int = 0
    order: int = 0
    mark: int = 0  # of its roles, which must equal the job's
    lifeline_port: int = 0


class NodeState(Struct):
    info: NodeInfo
    leaving: bool = False
    absent_since_s: float | None = None  # Its units may still run, so their seats stay taken.


class Seat(Struct):
    id: str
    node: str
    index: int  # the node's place in the unit, or a lone worker's place on the node
    gpus: tuple[int, ...]
    stopping: bool = False
    round: int = -1  # the last that its agent has begun


class UnitState(Struct):
    name: str
    role: str
    index: int
    seats: list[Seat] = []
    generation: int = 0  # It rises when the unit starts anew, with agents that know nothing of the last.
    resetting: bool = False  # It gets no seat until all of its last generation's are empty.
    ended: Literal["finished", "failed"] | None = None
    round: int = -1
    over_round: int = -1  # No worker of this round or an earlier one is left.
    void_round: int = -1  # the one that the last restart of every role has ended, or is ending
    charged_round: int = -1
    restarts: int = 0
    saves: bool = False  # Its agents may hold a checkpoint that is not in storage.
    arguments: Words = (False, [])  # what operators had changed when this generation began
    amendment: Words | None = None  # what they have changed since


class RoleState(Struct):
    spec: RoleSpec
    count: int  # of units; those with a higher index have been scaled away
    units: list[UnitState] = []
    is_scaled: bool = False
    restarts: int = 0
    charged_at_s: list[float] = []  # only under a restart window

    @property
    def active(self) -> list[UnitState]:
        return self.units[: self.count]

    def restarts_left(self, at_s: float) -> int:
        window_s = self.spec.window_s
        spent = self.restarts if window_s is None else sum(s > at_s - window_s for s in self.charged_at_s)
        return max(0, self.spec.max_restarts - spent)


class Ports(Struct, frozen=True):
    service: int  # for the role's own use
    master: int  # a group's coordinator, or MASTER_PORT for workers that restart alone
    store: int


class Site(Struct):
    """The fixed ports of a group, or of a role whose workers restart alone, on the node of its rank 0."""

    id: str
    node: str
    address: str
    ports: Ports | None = None
    # Its store has the keys of workers that have all ended while these differ, and must be emptied.
    stores_wanted: int = 0
    stores_opened: int = 0


class Outcome(Struct, frozen=True):
    verdict: Verdict
    failure: Failure | None = None


class Board(Struct):
    spec: JobSpec
    mark: int
    roles: dict[str, RoleState]
    nodes: dict[str, NodeState] = {}
    sites: dict[str, Site] = {}  # by `site_key`
    round: int = -1  # of the job, which ends only when its nodes change or an operator asks
    halted_round: int = -1
    made_ids: int = 0
    has_started: bool = False
    restarting: bool = False  # All roles start anew once no worker is left.
    fresh_starts: int = 0  # how often they have
    lacks_nodes_since_s: float | None = None
    doubted: tuple[float, Outcome] | None = None  # a failure that becomes the outcome at that time
    outcome: Outcome | None = None

    @classmethod
    def of(cls, spec: JobSpec, mark: int) -> "Board":
        roles = {}
        for role in spec.roles:
            count = role.workers * role.size.smallest if role.restart == "worker" else role.replicas or 1
            roles[role.name] = RoleState(role, count)
        return cls(spec, mark, roles)

    def units(self) -> list[UnitState]:
        return [unit for role in self.roles.values() for unit in role.units]

    def seats(self) -> list[tuple[UnitState, Seat]]:
        return [(unit, seat) for unit in self.units() for seat in unit.seats]

    def site_key(self, unit: UnitState) -> str | None:
        """Returns the key of the unit's site, if it needs one."""
        role = self.roles[unit.role].spec
        if role.restart == "worker":
            return role.name
        is_wanted = unit.index == 0 and any(role.name in other.needs for other in self.spec.roles)
        return unit.name if is_wanted or self.hosts_coordinator(role) else None

    def site_of_role(self, name: str) -> Site | None:
        return self.sites.get(f"{name}:0" if self.roles[name].spec.replicas else name)

    def hosts_coordinator(self, role: RoleSpec) -> bool:
        return self.spec.embedded and role.restart != "worker" and role.size.max_nodes > 1

    def new_id(self) -> str:
        self.made_ids += 1
        return f"{self.round}.{self.made_ids}"

    @property
    def final_outcome(self) -> Outcome | None:
        """Returns the outcome once no unit is left, after which it never changes."""
        return None if self.seats() else self.outcome


class Operation(Struct, frozen=True, tag=True):
    pass


class Members(Operation, frozen=True):
    """A round of the job has begun with these nodes."""

    round: int
    nodes: tuple[NodeInfo, ...]


class Leaving(Operation, frozen=True):
    node: str


class Gone(Operation, frozen=True):
    """An absent node's agent has ended, and so have its units."""

    node: str


class Tick(Operation, frozen=True):
    """Only carries the time."""


class Opened(Operation, frozen=True):
    site: str
    ports: Ports
    stores: int = 0  # the site's `stores_wanted`


class Began(Operation, frozen=True):
    seat: str
    round: int


class Saved(Operation, frozen=True):
    """A seat's workers have saved their first checkpoint."""

    seat: str


class Amended(Operation, frozen=True):
    """An operator has changed the arguments of a unit's script."""

    seat: str
    words: Words


class RoundOver(Operation, frozen=True):
    """A unit's round has ended, and the unit goes on. It has a failure if that costs a restart."""

    seat: str
    round: int
    failure: Failure | None


class Decided(Operation, frozen=True):
    """A unit has its verdict. Its agents may still be storing a checkpoint."""

    seat: str
    round: int
    verdict: Verdict
    failure: Failure | None = None
    is_fatal: bool = False


class Exited(Operation, frozen=True):
    """A seat's agent has ended. It is "killed" if that was meant to happen, but it had no time to finish."""

    seat: str
    how: Literal["done", "killed", "broken", "misconfigured", "unstored"] = "done"
    status: int = 0
    why: str = ""


class Scale(Operation, frozen=True):
    role: str
    count: int


class Halt(Operation, frozen=True):
    """An operator or a time limit has ended this round of the job, so all units stop."""

    round: int
    afresh: bool


Report = Began | Saved | Amended | RoundOver | Decided | Exited
BoardOperation = Members | Leaving | Gone | Tick | Opened | Scale | Halt | Report


class Said(Struct, frozen=True):
    text: str
    restarted_by: str = ""  # the role whose failure has restarted the job


class Unpublish(Struct, frozen=True):
    """The addresses and other keys that the unit's workers own up to this round are void."""

    unit: str
    round: float


class ClearStore(Struct, frozen=True):
    pass


Effect = Said | Unpublish | ClearStore
