"""What an agent and its holder say to each other, and what holders say among themselves."""

from msgspec import Struct

from elaunch.checkpoint.records import CheckpointId, Count, RankShare, WritingRun
from elaunch.endpoints import Endpoint

LINK_SERVICE = "holder"

RoundKey = tuple[int, int]  # the run, and the round's number


class HolderMessage(Struct, tag=True, frozen=True):
    pass


class HolderNode(Struct, frozen=True, array_like=True):
    """A node's holder."""

    node: str
    name: str
    endpoint: Endpoint
    ranks: tuple[int, int] = (0, 0)  # its workers' first, and how many; none outside the round


# From the agent. Each is answered with `Done`.


class Setup(HolderMessage, frozen=True):
    node: str
    job: bytes
    secret: bytes | None
    folder: bytes | None
    every_s: float
    copies: int


class RoundBegan(HolderMessage, frozen=True):
    key: RoundKey
    group_rank: int
    ranks: tuple[int, int]
    world_size: int
    root: Endpoint  # the agent of group rank 0, whose holder decides for the round
    after_failure: bool  # the round before this one failed, and a checkpoint could be the reason
    after_hold: bool  # someone has had the chance to mend the script


class RoundNodes(HolderMessage, frozen=True):
    """For the root."""

    key: RoundKey
    members: list[HolderNode]  # by group rank
    others: list[HolderNode]  # the agents of the job's other nodes


class RoundOver(HolderMessage, frozen=True):
    pass


class SaveSoon(HolderMessage, frozen=True):
    """Make due() true once. It is done when that checkpoint is safe; if `last` is false, also stored."""

    last: bool
    leaving: bool = False


class Leave(HolderMessage, frozen=True):
    """See to it that the newest checkpoint does not need this node."""

    job_is_over: bool
    others: list[HolderNode]  # agents
    own: HolderNode  # as others reach this holder


class Ping(HolderMessage, frozen=True):
    pass


Instruction = Setup | RoundBegan | RoundNodes | RoundOver | SaveSoon | Leave | Ping


# From the holder.


class SafeStatus(HolderMessage, frozen=True):
    safe: CheckpointId | None = None  # the newest that has all its copies, or is in storage
    copies: int = 0  # of that one, in memory
    stored: CheckpointId | None = None


class Done(HolderMessage, frozen=True):
    number: int
    error: str = ""


class Notify(HolderMessage, frozen=True):
    text: str


class LogEvent(HolderMessage, frozen=True):
    """For the event log."""

    facts: dict[str, int | str | None]


class DueCalled(HolderMessage, frozen=True):
    """A worker has called due() in this round."""


class SaveMade(HolderMessage, frozen=True):
    """A worker has saved in this round."""


Notice = SafeStatus | Done | Notify | LogEvent | DueCalled | SaveMade


# Between holders.


class Lineage(Struct, frozen=True):
    """What one round hands on to the next."""

    key: RoundKey
    run: WritingRun
    round: Count  # as in its checkpoints' identities
    resumed: CheckpointId | None = None
    failures: int = 0  # of rounds in a row, right after they loaded that one
    passed_over: tuple[CheckpointId, ...] = ()
    spared: tuple[CheckpointId, ...] = ()  # damaged or passed over in this run, and so never deleted by it

    @property
    def order(self) -> tuple[int, int]:
        return self.run.generation, self.round


class TakeInventory(Struct):
    """Waits until that round's workers have ended, or have made so many saves."""

    key: RoundKey | None = None
    saves: int | None = None


class Inventory(Struct):
    host: str
    shares: list[tuple[CheckpointId, list[int]]]
    lineage: Lineage | None
    status: SafeStatus
    unstored_s: float  # since the last write to storage
    cost_s: float | None
    ran_s: float | None  # from its workers' latest() to the end of that round
    running: bool
    leaving: bool
    storing: bool  # it will write what it holds to storage before it goes

    def ranks_of(self, checkpoint: CheckpointId) -> list[int]:
        return next((ranks for each, ranks in self.shares if each == checkpoint), [])


class Verify(Struct):
    checkpoint: CheckpointId
    stored_ranks: list[int] | None = None  # None: the copies in memory


class Verified(Struct):
    shares: list[RankShare]
    problems: list[str]


class Fetch(Struct):
    """Take copies from that holder."""

    checkpoint: CheckpointId
    shares: list[RankShare]
    source: HolderNode
    lineage: Lineage


class Read(Struct):
    checkpoint: CheckpointId
    rank: Count
    offset: Count
    size: Count


class Persist(Struct):
    checkpoint: CheckpointId
    ranks: list[int]
    run: WritingRun


class AskPlan(Struct):
    key: RoundKey
    saves: int


class ResumePlan(Struct):
    """The root's answer to latest() after so many saves in a round."""

    saves: int
    lineage: Lineage
    members: list[HolderNode]
    hosts: list[str]
    status: SafeStatus
    unstored_s: float
    keep: list[CheckpointId]
    chosen: CheckpointId | None = None
    shares: list[RankShare] = []  # by rank, as is the next
    holders: list[list[int]] = []  # group ranks; none for a share that was verified in storage
    cost_s: float | None = None  # of a save, in earlier rounds
    warning: str = ""  # for every node's console


class AskDue(Struct):
    key: RoundKey
    call: int
    saves: int  # that the asking rank has made


class AskSave(Struct):
    key: RoundKey
    last: bool


class Replicate(Struct):
    """Keep each rank's save of that number, and copy it."""

    serial: int


class Replicated(Struct):
    """Of one node, or of several."""

    newest: int  # the highest number that all their ranks have reached
    furthest: int  # that any has
    slowest_rank: int
    pending: bool = False
    missed: bool = False  # a rank has gone past that number, and no longer has it
    steps: list[int] = []
    copied: bool = True
    spilled: bool = False  # a share went straight to storage
    only_rank_0: bool = True  # the other shares are empty
    cost_s: float = 0.0


class Retain(Struct):
    keep: list[CheckpointId]
    status: SafeStatus
    whole: CheckpointId | None
    only_rank_0: bool
    cost_s: float | None
