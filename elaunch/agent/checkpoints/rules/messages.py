"""Defines what an agent and its holder say to each other, and what holders say among themselves."""

from typing import Literal

from msgspec import Struct, field

from elaunch.checkpoint.records import Branch, CheckpointId, Count, RunId, ShareInfo, Unavailable, WritingRun
from elaunch.checkpoint.rules.catalog import Request
from elaunch.checkpoint.rules.folder import Writer
from elaunch.endpoints import Endpoint

RoundKey = tuple[int, int]  # the run, and the round's number
NEVER = 2**62  # stands for the count of saves of ranks that are not waited for


class Unanswered(Unavailable):
    """Another holder was silent. It may be alive."""


class Gone(Unanswered):
    """Nothing listens where that holder was."""


class Message(Struct, tag=True, frozen=True):
    pass


class HolderNode(Struct, frozen=True, array_like=True):
    """Names a node's holder, or its agent while the holder's port is not known."""

    node: str
    name: str
    endpoint: Endpoint
    ranks: tuple[int, int] = (0, 0)  # its workers' first, and how many; none outside the round


class Blank(Struct, frozen=True, array_like=True, order=True):
    """Names a range of ranks whose shares have no data, so that knowing of them is as good as holding them."""

    start: Count
    stop: Count
    content: Literal["nothing", "absent"] = "nothing"


# From the agent. Each is answered with `Done`.


class Settings(Struct, frozen=True):
    node: str
    host: str  # tells machines apart
    job: str
    has_secret: bool
    folder: bytes | None  # the one that the user named
    default_parent: bytes
    every_s: float
    copies: int
    grace_s: float
    writer: Writer
    request: Request = field(default_factory=Request)


class Rollback(Struct, frozen=True):
    """Names the checkpoint that an operator has set the job back to, and the run that goes on from there."""

    checkpoint: CheckpointId
    run: RunId


class RoundBegan(Message, frozen=True):
    key: RoundKey
    group_rank: int
    ranks: tuple[int, int]
    world_size: int
    root: Endpoint  # the agent of group rank 0, whose holder decides for the round
    since: int  # this node has been in every round from that one on
    # If a checkpoint could be why the round before failed: the node that is blamed, or "" if that is uncertain.
    failed_on: str | None = None
    after_hold: bool = False  # someone has had the chance to mend the script
    was_planned: bool = False  # the round before was stopped, and did not fail
    rollback: Rollback | None = None  # the job's last
    command: tuple[str, ...] = ()


class RoundNodes(Message, frozen=True):
    """Tells the root who its members are."""

    key: RoundKey
    members: list[HolderNode]  # by group rank
    others: list[HolderNode]  # the agents of the job's other nodes
    can_lose_one: bool  # a bad node can be made to sit out


class WorkersSucceeded(Message, frozen=True):
    """Says that this node's workers are done. The round goes on, since other nodes' workers may still save and load."""


class WorkersStopped(Message, frozen=True):
    """Says how long ago the workers, which have now ended, were told to stop."""

    told_s_ago: float


class RoundOver(Message, frozen=True):
    pass


class RoundFailed(Message, frozen=True):
    """Says that this round has ended by a failure or a lost node."""

    key: RoundKey


class JobRuns(Message, frozen=True):
    """Gives the agent of group rank 0 while any round runs, with or without this node."""

    root: Endpoint | None


class SaveSoon(Message, frozen=True):
    """Make due() true once. It is done when that checkpoint is safe; if `last` is false, also stored."""

    last: bool
    leaving: bool = False


class HandOver(Message, frozen=True):
    """See to it that the next round does not need this node for the newest checkpoint."""

    others: list[HolderNode]  # agents


class Leave(Message, frozen=True):
    """See to it that the last save is in storage. The error says why it is not, and where it is instead."""

    job_is_over: bool
    succeeded: bool = False
    in_a_hurry: bool = False  # a signal or the time limit ends the node, and a kill may follow
    was_in_last_round: bool = True
    failed: bool = False
    rollback: Rollback | None = None  # the job's last


class PinStep(Message, frozen=True):
    """Find the stored step that an operator has named, keep it from being pruned, and send `StepPinned`."""

    name: str


class LimitMemory(Message, frozen=True):
    most_bytes: int


Instruction = (
    RoundBegan
    | RoundNodes
    | WorkersSucceeded
    | WorkersStopped
    | RoundOver
    | RoundFailed
    | JobRuns
    | SaveSoon
    | HandOver
    | Leave
    | PinStep
    | LimitMemory
)


# To the agent.


class SafeStatus(Message, frozen=True):
    safe: CheckpointId | None = None  # the newest that has all its copies, or is in storage
    copies: int = 0  # of that one, in memory
    stored: CheckpointId | None = None


class ShowStatus(Message, frozen=True):
    status: SafeStatus
    folder: str


class Notify(Message, frozen=True):
    text: str


class LogEvent(Message, frozen=True):
    facts: dict[str, int | str | None]


class DueCalled(Message, frozen=True):
    """A worker has called due() in this round."""


class SaveMade(Message, frozen=True):
    """A worker has saved in this round."""


class StopJob(Message, frozen=True):
    why: str


class StepPinned(Message, frozen=True):
    name: str
    checkpoint: CheckpointId


class Diverged(Message, frozen=True):
    step: int
    summary: str


Notice = Diverged | StepPinned | ShowStatus | Notify | LogEvent | DueCalled | SaveMade | StopJob


# Between holders. Every request is safe to repeat.


class Lineage(Struct, frozen=True):
    """Holds what one round hands on to the next."""

    key: RoundKey
    run: WritingRun
    round: Count  # as in its checkpoints' identities
    first_run: RunId  # names the default folder
    resumed: CheckpointId | None = None
    failures: tuple[str, ...] = ()  # where rounds in a row have failed right after they loaded that one
    passed_over: tuple[CheckpointId, ...] = ()
    spared: tuple[CheckpointId, ...] = ()  # damaged or passed over in this run, and so never deleted by it
    failed_on: CheckpointId | None = (
        None  # an earlier run's marked step, which a round loaded before it failed
    )

    @property
    def order(self) -> tuple[int, int]:
        return self.run.generation, self.round

    def has_written(self, checkpoint: CheckpointId) -> bool:
        """Return whether these agents saved the checkpoint, and did not merely find it."""
        return checkpoint.run in (self.run.id, *self.run.replaces)

    def has_given_up(self, checkpoint: CheckpointId) -> bool:
        """Return whether the job has gone back from this checkpoint because it is damaged or not finite."""
        return checkpoint in self.spared and checkpoint not in (*self.passed_over, self.resumed)


class Work(Struct, frozen=True):
    """Says what one node's workers did in the round of its lineage."""

    nodes: int  # of that round
    reached: int  # the count of saves that all its ranks have made
    committed: int  # the last save that none of its ranks failed to make
    furthest: int
    newest: CheckpointId | None  # that any of its ranks saved
    safe: CheckpointId | None  # the newest that was called safe
    silent: list[int]  # ranks that have not saved, and are waited for
    excused: list[Blank]  # ranks that have not saved, and are not waited for
    irregular: bool  # storage may have a checkpoint of this round that memory does not show
    unpaired: bool  # the last saves cannot become whole
    is_final: bool  # a rank made its last save because it was told to stop
    ran_s: float | None  # from latest() to the end of the round
    had_trouble: bool  # a worker could not read or write storage
    has_failed: bool  # that round did, or a later one before it had chosen a checkpoint


class Inventory(Struct):
    host: str
    shares: list[tuple[CheckpointId, list[int]]]
    blanks: list[tuple[CheckpointId, list[Blank]]]
    lineage: Lineage | None
    work: Work | None
    status: SafeStatus
    unstored_s: float  # since the last write to storage
    cost_s: float | None
    since: RoundKey | None  # it has been in every round from that one on
    running: bool
    leads: bool  # it is the root of a running round
    leaving: bool
    short_of_memory: bool
    members: list[HolderNode]  # of its lineage's round, if they were asked for
    non_finite: list[tuple[CheckpointId, str]]
    multiples: list[CheckpointId]


class TakeInventory(Message, frozen=True):
    """Asks for an `Inventory`.

    The answer waits a while until that round's workers have ended, or made so many saves.
    """

    key: RoundKey | None = None
    saves: int | None = None
    with_members: bool = False


class VerifyMemory(Message, frozen=True):
    checkpoint: CheckpointId


class VerifyStored(Message, frozen=True):
    checkpoint: CheckpointId
    ranks: list[int]
    lineage: Lineage


class Fetch(Message, frozen=True):
    """Take copies from that holder."""

    checkpoint: CheckpointId
    shares: list[tuple[int, ShareInfo]]
    blanks: list[Blank]
    source: HolderNode
    lineage: Lineage
    lasting: bool = False  # keep them until the next round has chosen


class Store(Message, frozen=True):
    """Write these ranks' shares. The answer is the ranks that it does not have."""

    checkpoint: CheckpointId
    ranks: list[int]
    blanks: list[Blank]
    lineage: Lineage
    stall_s: float
    again: bool = False  # over copies that may be damaged


class NoteScattered(Message, frozen=True):
    """Says that the nodes' parts of this checkpoint went to folders of their own."""

    checkpoint: CheckpointId
    oldest_kept: CheckpointId  # the parts of earlier ones may go
    lineage: Lineage


class ForgetMultiple(Message, frozen=True):
    """Says that a save which --checkpoint-keep-every keeps is in storage now."""

    checkpoint: CheckpointId


class ListStored(Message, frozen=True):
    """Asks for the newest whole checkpoint that a node sees, to find out whether the nodes share the folder."""

    first_run: RunId


class Excuse(Message, frozen=True):
    """Stop waiting for the ranks that have not saved in that round."""

    key: RoundKey


class TakeStatus(Message, frozen=True):
    status: SafeStatus
    lineage: Lineage
    is_unshared: bool = False  # what is stored is in a folder that the receiver may not see


class ResumePlan(Message, frozen=True):
    """Holds the root's answer to latest() after so many saves in a round."""

    saves: int
    lineage: Lineage
    members: list[HolderNode]
    hosts: list[str]
    status: SafeStatus
    unstored_s: float
    keep: list[CheckpointId]
    chosen: CheckpointId | None
    shares: list[ShareInfo]  # by rank, as is the next
    holders: list[list[int]]  # group ranks; none for a share that has no data, or was verified in storage
    cost_s: float | None  # of a save, in earlier rounds
    warning: str  # for every node's console

    @property
    def start(self) -> Branch | None:
        """Return the run's branch if the round resumes from where that begins, and not from a save of its own."""
        branch = self.lineage.run.branch
        return branch if branch and branch.start == self.chosen else None


class AskPlan(Message, frozen=True):
    key: RoundKey
    saves: int


class AskDue(Message, frozen=True):
    key: RoundKey
    call: int
    saves: int  # that the asking rank has made


class AskSave(Message, frozen=True):
    key: RoundKey
    last: bool


class AskStore(Message, frozen=True):
    """Have the root of a running round store its newest checkpoint now."""


class ReportWait(Message, frozen=True):
    """A node has saved for a while, and no checkpoint has become whole."""

    key: RoundKey
    do_without: bool


class Sync(Message, frozen=True):
    """Goes from the root to every member: what to keep, what is safe, and which save to copy next."""

    key: RoundKey
    number: int
    keep: list[CheckpointId]
    status: SafeStatus
    whole: CheckpointId | None
    blanks: list[Blank]  # of `whole`
    cost_s: float | None
    serial: int | None
    last_finite: CheckpointId | None  # if later ones are marked, and it is still to be stored
    multiples: list[
        CheckpointId
    ]  # those up to `whole` that --checkpoint-keep-every keeps, and are not stored
    missed: int  # the serial of the last save that some rank has turned out to lack


class Synced(Struct):
    """Answers `Sync` for one node, or for several."""

    complete: bool = True  # every node answered
    furthest: int = 0  # the highest count of saves of any rank
    pending: bool = False
    missed: bool = False  # a rank has gone past that save, and no longer has it
    steps: list[int] = []
    copied: bool = True
    spilled: bool = False  # a share went straight to storage
    blanks: list[Blank] = []
    cost_s: float = 0.0
    non_finite: str = ""


PeerRequest = (
    TakeInventory
    | VerifyMemory
    | VerifyStored
    | Fetch
    | Store
    | NoteScattered
    | ForgetMultiple
    | ListStored
    | Excuse
    | TakeStatus
    | ResumePlan
    | AskPlan
    | AskDue
    | AskSave
    | AskStore
    | ReportWait
    | Sync
)
