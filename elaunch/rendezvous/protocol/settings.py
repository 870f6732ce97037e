"""One node's settings, and the keys and timings that follow from them."""

import math
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import quote

from elaunch import __version__
from elaunch.net.tree import FAN_OUT
from elaunch.rendezvous.protocol.records import Budget, Size

# Nodes that die together are accused in this many keys at a time, since every node hears of each.
SUSPICION_KEYS = 16


def default_lease_ttl_s(max_nodes: int) -> int:
    """Returns 5 s up to 277 nodes, 10 s for 1,024 and 30 s from 10,000: about 1,000 renewals a second at most."""
    return min(30, max(5, math.ceil(0.3 * math.sqrt(max_nodes))))


class Keys:
    """A job's keys. Every node watches `shared`. Only the lead watches `nodes`, which keeps the traffic linear."""

    def __init__(self, prefix: str, job_id: str) -> None:
        self.root = f"{prefix.rstrip('/')}/{quote(job_id, safe='', errors='surrogateescape')}/"
        self.shared = self.root + "shared/"
        self.job = self.shared + "job"
        self.lead = self.shared + "leader"
        self.suspicions = tuple(f"{self.shared}suspects/{number}" for number in range(SUSPICION_KEYS))
        self.nodes = self.root + "nodes/"
        self.live = self.nodes + "live/"  # by node id
        self.kept = self.nodes + "kept/"  # by group rank: reports that must outlast their node
        self.ranks = self.root + "ranks/"
        self.members = self.root + "members/"
        self.draft = self.members + "draft"

    def pages(self, area: int) -> str:
        return f"{self.members}{area}/"

    def page(self, area: int, number: int) -> str:
        return f"{self.pages(area)}{number:05}"


@dataclass(frozen=True)
class Settings:
    job_id: str
    size: Size
    coordinator: str  # as messages name it
    embedded: bool = False
    movable: bool = False  # the coordinator is embedded, and another node may take it over
    endpoint: str = ""  # that of a movable coordinator, unless only this machine can reach it that way
    endpoint_is_name: bool = False  # so it may pass to another machine while its owner runs
    ended_runs: tuple[int, ...] = ()  # earlier ones under this id, whose verdicts this machine has seen
    budget: Budget = Budget()  # noqa: RUF009 - it is frozen
    token_mark: str = ""
    name: str = ""
    workers: int = 1
    role: str = "default"
    node_rank: int | None = None
    node_rank_is_required: bool = True  # or else only preferred, and two nodes may ask for the same
    prefix: str = "/elaunch"
    lease_ttl_s: int = 5
    join_timeout_s: float = 600.0
    quiet_window_s: float = 2.0
    last_call_timeout_s: float = 30.0
    takeover_delay_s: float = 60.0
    cool_down_s: float = 30.0
    first_round: int = 0  # these two carry a job on across the rounds of another back end
    restarts_spent: int = 0
    first_nodes: int = 1  # A job of roles starts only with so many, and then goes on with any number.
    # Only the simulator changes the rest, to reach the rules for mixed releases and for large jobs.
    release: str = __version__
    fan_out: int = FAN_OUT
    max_listed_nodes: int = 32  # the members of a larger round are in pages
    page_nodes: int = 8  # on average

    @cached_property
    def keys(self) -> Keys:
        return Keys(self.prefix, self.job_id)

    @property
    def restorable_for_s(self) -> int:
        """For this long after a node was last in touch, a missing job record cannot be an expired verdict."""
        return math.ceil(min(max(self.takeover_delay_s, self.join_timeout_s), 86_400)) + self.lease_ttl_s

    @property
    def run_ttl_s(self) -> int:
        """The job record's lease, which outlasts every node that may still be waiting to get back to it."""
        return self.restorable_for_s + 2 * self.lease_ttl_s

    @property
    def keep_alive_every_s(self) -> float:
        return self.lease_ttl_s / 3

    @property
    def keep_alive_timeout_s(self) -> float:
        """A renewal's time-out, short enough to try a second member of the cluster before workers must be killed."""
        return self.lease_ttl_s * 0.25

    @property
    def write_timeout_s(self) -> float:
        return self.lease_ttl_s * 0.6

    @property
    def snapshot_timeout_s(self) -> float:
        """A snapshot's time-out. A crowd that gave up sooner would ask a busy coordinator again, and keep it busy."""
        return max(5.0, self.write_timeout_s)

    @property
    def fence_margin_s(self) -> float:
        """Workers are killed this long before a lease or a promise can end."""
        return self.lease_ttl_s * 0.1

    @property
    def ask_ahead_s(self) -> float:
        """Confirmations are sought once the lease has less than this to run."""
        return self.lease_ttl_s * 0.4

    @property
    def ask_every_s(self) -> float:
        return self.lease_ttl_s * 0.15

    @property
    def lease_lapse_s(self) -> float:
        """How long the keys of a node that died usually stay. etcd may keep them for any time."""
        return self.lease_ttl_s + 1.5
