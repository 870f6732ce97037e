"""What nodes tell each other about the embedded coordinator, and the commands and events that carry it."""

from typing import Annotated, Literal

from msgspec import Meta

from elaunch.rendezvous.protocol.messages import Message
from elaunch.rendezvous.protocol.records import Job, Member, Record

Ballot = tuple[int, str]  # a number, and the node that would host under it
Role = Literal["follower", "candidate", "host", "ended"]
Voters = Annotated[tuple[Member, ...], Meta(min_length=1)]  # the host comes first
Kept = tuple[tuple[str, bytes], ...]  # the keys and values of the reports that outlast their nodes


class Replica(Record, frozen=True):
    """All that another node needs to carry the job on. The host sends each version to the voters."""

    founder: str  # stands for the first host, and tells this job from another at the same endpoint
    ballot: Ballot
    serial: int
    opened: Ballot  # under which the host began its keys
    lease_s: int  # how long a voter that is sent this votes for nobody else
    voters: Voters
    former: tuple[Voters, ...] = ()  # earlier voters, whose quorums are needed until all `voters` hold this
    job: Job | None = None
    kept: Kept = ()
    endpoints: tuple[str, ...] = ()  # those that the job's nodes were given, where a new agent may start

    @property
    def host(self) -> Member:
        return self.voters[0]

    @property
    def version(self) -> tuple[Ballot, int]:
        return self.ballot, self.serial

    @property
    def electorates(self) -> tuple[Voters, ...]:
        return *self.former, self.voters

    @property
    def everyone(self) -> dict[str, Member]:
        """The members of all electorates, by id."""
        return {member.id: member for voters in self.electorates for member in voters}


class Standing(Record, frozen=True):
    """One node's state, which is both the question and the answer of every call.

    A host that calls asks the other to hold its replica, and a candidate asks for the vote.
    """

    member: Member
    role: Role
    ballot: Ballot  # it takes nothing under a lower one
    replica: Replica | None
    free: bool = False  # it would vote for a new host
    joined: bool = False  # it has been in touch with a run that has had a round, and may go on with that
    in_touch: bool = False  # it has a lease
    at_endpoint: bool = False  # it was started at the endpoint's address
    deserted: str = ""  # the founder of a job whose voters, as it knows, have all ended
    endpoint: str = ""  # the one that it was given
    ended: tuple[str, ...] = ()  # the voters that, as it knows, have ended or were replaced at the endpoint
    outcome: Job | None = None  # the record with whose verdict it has ended
    ended_runs: tuple[int, ...] = ()  # those under this id that, as it knows, have had their verdicts

    @property
    def node(self) -> str:
        return self.member.id


class Call(Message, frozen=True):
    """Exchange standings with a node, or else with whoever listens at the endpoint. Send `Returned`."""

    member: Member | None
    standing: Standing
    sent_at: float
    timeout_s: float
    endpoint: str = ""  # another than this node's own

    @property
    def callee(self) -> str:
        return self.member.id if self.member else self.endpoint


class Returned(Message, frozen=True):
    call: Call
    standing: Standing | None  # None: no answer in time


class Probe(Message, frozen=True):
    """Dial a silent node's port, and send `Reached` if its machine accepts or refuses in time."""

    member: Member
    timeout_s: float


class Reached(Message, frozen=True):
    """Another machine has answered, so this node is not cut off."""


class Called(Message, frozen=True):
    """Another node's standing. It gets one `Respond`, unless this node exits first."""

    standing: Standing | None  # None: it is no node, and only wants ours
    asks: bool  # it is meant for this very node, which may then vote or promise


class Respond(Message, frozen=True):
    called: Called
    standing: Standing


class Heard(Message, frozen=True):
    """A standing that came down a lifeline, or from the coordinator that this node has connected to."""

    standing: Standing


class HeardAtEndpoint(Message, frozen=True):
    standing: Standing
    address: str  # what the endpoint's name stood for


class Died(Message, frozen=True):
    """A node's process has provably ended, and this was the last standing that it sent down its lifeline."""

    standing: Standing


class Publish(Message, frozen=True):
    """This is the node's standing now. With `urgent`, send it down all lifelines before the next command."""

    standing: Standing
    urgent: bool


class KeepLifelines(Message, frozen=True):
    """Hold a lifeline from each of these nodes and no others, and send `Heard` and `Died`."""

    members: tuple[Member, ...]


class Follow(Message, frozen=True):
    """Send requests to this node's coordinator only. None means whichever is at the endpoint."""

    host: Member | None


class Disconnected(Message, frozen=True):
    """The connection to the coordinator has broken."""


class BoundEndpoint(Message, frozen=True):
    """This node has begun to listen at the endpoint."""


class ShutOut(Message, frozen=True):
    """A caller with another secret says that it is of a running job with this node's id. It may be a stranger."""

    is_refutable: bool  # A second node with our secret shows that we are the job.


class Open(Message, frozen=True):
    """Host a coordinator with this replica's records, in place of any other. It serves nothing before `Serve`."""

    replica: Replica


class Stored(Message, frozen=True):
    """The records of a replica have changed at this node's coordinator, which keeps that to itself until `Serve`."""

    opened: Ballot
    revision: int
    job: bytes | None
    kept: Kept


class Serve(Message, frozen=True):
    """Answer requests until that time, and show the changes up to that revision."""

    until: float
    revision: float


class Close(Message, frozen=True):
    """Stop hosting, and drop what has not been shown."""
