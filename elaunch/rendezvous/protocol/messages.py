"""The commands that the rules give, the events that they take, and the turn that carries both and the time."""

import math
from typing import Any, Literal

from msgspec import Struct

from elaunch.net.links import LinkState
from elaunch.rendezvous.coordinators.contract import Entry, Txn
from elaunch.rendezvous.protocol.records import Ending, Job, Member, Placement, Verdict

RETRY_S = 0.25


class Message(Struct, frozen=True):
    pass


class Grant(Message, frozen=True):
    lease: int
    ttl_s: int
    timeout_s: float


class KeepAlive(Message, frozen=True):
    lease: int
    timeout_s: float


class Revoke(Message, frozen=True):
    lease: int
    timeout_s: float


class Commit(Message, frozen=True):
    txn: Txn
    timeout_s: float


Request = Grant | KeepAlive | Revoke | Commit


class Replied(Message, frozen=True):
    """The outcome of a request. Every request gets exactly one."""

    request: Request
    result: Any = None
    error: str = ""
    misconfigured: bool = False
    over_quota: bool = False


class AwaitCompany(Message, frozen=True):
    """Until then, this node is to start no first round alone."""

    until: float


class Watch(Message, frozen=True):
    """Send a snapshot of the prefix and then its changes, and start over after any break."""

    prefix: str
    timeout_s: float  # for a snapshot
    also_read: tuple[str, ...] = ()  # with each snapshot


class Unwatch(Message, frozen=True):
    watch: Watch


class Changed(Message, frozen=True):
    watch: Watch
    entries: tuple[Entry, ...]
    snapshot_at: int | None = None
    asked_at: float = -math.inf  # when the snapshot was requested


class Question(Message, frozen=True):
    """Is `node` still in this round? A neighbour gives its rank, and so asks for promises too."""

    node: str
    run: int
    round: int
    asker: int | None = None


class Answer(Message, frozen=True):
    """A member's state. To a neighbour it speaks for this whole side of the tree, and "running" for any of it.

    "absent" means that nothing listens on the node's port, or another program or agent does.
    """

    state: Literal["running", "finished", "stopping", "gone", "absent"]
    promise_s: float = 0.0  # from the question's arrival: none of them becomes free before that


class Ask(Message, frozen=True):
    member: Member
    question: Question
    sent_at: float
    timeout_s: float


class Answered(Message, frozen=True):
    ask: Ask
    answer: Answer | None  # None: no answer in time


class Asked(Message, frozen=True):
    """Another node's question. It gets one `SendAnswer`, unless this node exits first."""

    question: Question


class SendAnswer(Message, frozen=True):
    asked: Asked
    answer: Answer


class KeepLinks(Message, frozen=True):
    """Accept links as `node`, hold one to each of these members and no others, and send `LinkChanged`."""

    node: str
    members: tuple[Member, ...]


class PingLinks(Message, frozen=True):
    pass


class LinkChanged(Message, frozen=True):
    node: str
    state: LinkState


class Prepare(Message, frozen=True):
    """Reserve ports for the next round, and say so with `Prepared`."""

    check_health: bool


class Prepared(Message, frozen=True):
    """Its fields go into the node's record under the same names."""

    address: str
    peer_port: int
    master_port: int
    store_port: int
    hosts_coordinator: bool = False
    healthy: bool = True


class RestartFileSeen(Message, frozen=True):
    """Says whether the file of --restart-file exists. A node sends it before it joins, and before each report."""

    exists: bool


class RunCheck(Message, frozen=True):
    """Check this node for the `Gate`, whose subclass of this says how, and send `Checked`."""


class Checked(Message, frozen=True):
    result: object  # anything that can be stored as JSON


class StartRound(Message, frozen=True):
    job: Job
    placement: Placement
    restarts_left: int

    @property
    def group_rank(self) -> int:
        return self.placement.rank


class StopRound(Message, frozen=True):
    """Stop the workers, or kill them at once if there is no ending. It is given again when the ending changes."""

    ending: Ending | None


class JobChanged(Message, frozen=True):
    job: Job


class Say(Message, frozen=True):
    text: str


class Finished(Message, frozen=True):
    """This node is done: with the job's verdict, with a problem of its own, or because it left."""

    verdict: Verdict | None = None
    problem: Literal["config", "node", "timeout", "unreachable", "expired"] | None = None
    why: str = ""
    rejoins: bool = False  # The agent's next session joins the job again, perhaps with another secret.


class Turn:
    """One pass of the rules. It gathers their commands, and the earliest time that they wait for."""

    def __init__(self, now: float) -> None:
        self.now = now
        self.wake_at = math.inf
        self.commands: list[Message] = []

    def wake_by(self, time: float) -> None:
        if self.now < time < self.wake_at:
            self.wake_at = time

    def wait_until(self, time: float) -> bool:
        """Asks for a turn at that time. Returns whether it has come."""
        if self.now < time < self.wake_at:
            self.wake_at = time
        return self.now >= time

    def do(self, command: Message) -> None:
        self.commands.append(command)


class Slot:
    """Keeps at most one request in flight, with a pause after an error."""

    def __init__(self) -> None:
        self.request: Request | None = None
        self.sent_at = -math.inf
        self.error = ""
        self._retry_at = -math.inf

    def ready(self, turn: Turn) -> bool:
        return self.request is None and turn.wait_until(self._retry_at)

    def send(self, turn: Turn, request: Request) -> None:
        self.request, self.sent_at = request, turn.now
        turn.do(request)

    def succeeded(self, reply: Replied) -> bool:
        """Takes the reply if it is ours. Returns whether it is, and has no error."""
        if reply.request is not self.request:
            return False
        self.request, self.error = None, reply.error
        if reply.error:
            self.pause(self.sent_at)
        return not reply.error

    def pause(self, since: float) -> None:
        self._retry_at = since + RETRY_S
