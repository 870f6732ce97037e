"""Holds what all parts of a holder's rules share: its memory, the round, the folder, and the way to other holders."""

import math
import posixpath
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from msgspec import Struct, field

from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.commands import Call, FindHolder
from elaunch.agent.checkpoints.rules.holdings import Holdings, merge_blanks
from elaunch.agent.checkpoints.rules.survey import Survey, newest
from elaunch.checkpoint.records import CheckpointError, CheckpointId, Unavailable
from elaunch.checkpoint.rules.catalog import DEFAULT_PREFIX, describe_non_finite, stand_in
from elaunch.checkpoint.rules.folder import FolderRules, Place
from elaunch.checkpoint.rules.tasks import Condition, Tasks
from elaunch.checkpoint.schedule import Faults
from elaunch.endpoints import Endpoint

SILENCE_S = 10.0  # from a holder that is at work for us
BRIEF_SILENCE_S = 3.0  # from one that only has to answer
OUTSIDER_SILENCE_S = 1.0  # from a node outside the round, which may be dead while the restart waits
MAX_LISTERS = 32  # how many members are asked what they see in storage, since each must list all of it

_ENTER_WAIT_S = 5.0


class LocalWork(Struct):
    """Records what this node's workers have done in the round of its plan. The dictionaries are by rank."""

    ranks: tuple[int, int]
    world_size: int
    saves: dict[int, int] = {}  # that have ended, whether or not they failed
    committed: dict[int, int] = {}  # the serial of the last that did not fail
    begun: dict[int, tuple[int, int]] = {}  # the ticket and the serial of the last save that began
    calls: dict[int, tuple[int, int]] = {}  # the ticket and the number of the last call of due() that asked
    spilled: dict[int, CheckpointId] = {}  # the last save, if it went straight to storage
    non_finite: dict[int, str] = {}  # of the last save, if it went straight to storage
    steps: dict[int, int] = {}  # of the last save that did not fail
    costs_s: dict[int, float] = {}
    excused: dict[int, m.Blank] = {}
    newest: CheckpointId | None = None
    safe: CheckpointId | None = None
    irregular: bool = False
    began_at: float = 0.0  # the last save of any rank
    unpaired: bool = False
    is_final: bool = False
    had_trouble: bool = False
    has_failed: bool = False
    loaded_at: float | None = None
    ran_s: float | None = None

    @property
    def own_ranks(self) -> range:
        return range(self.ranks[0], self.ranks[0] + self.ranks[1])

    def reached(self) -> int:
        """Return the count of saves that every rank has made which is waited for."""
        return min([self.saves.get(r, 0) for r in self.own_ranks if r not in self.excused], default=m.NEVER)

    def furthest(self) -> int:
        return max(self.saves.values(), default=0)

    def excuse(self, plan: m.ResumePlan, have_finished: bool) -> None:
        """Stop waiting for the ranks that have never saved, unless a state that they resumed would be lost."""
        for rank in self.own_ranks:
            content = stand_in(rank, self.world_size, plan.shares, have_finished)
            if rank not in self.begun and content in ("nothing", "absent"):
                self.excused[rank] = m.Blank(rank, rank + 1, "nothing" if content == "nothing" else "absent")

    def summary(self, nodes: int) -> m.Work:
        silent = [rank for rank in self.own_ranks if rank not in self.begun and rank not in self.excused]
        committed = min(
            (self.committed.get(r, 0) for r in self.own_ranks if r not in self.excused), default=m.NEVER
        )
        excused = merge_blanks(self.excused.values())
        flags = (self.irregular, self.unpaired, self.is_final, self.ran_s, self.had_trouble, self.has_failed)
        return m.Work(
            nodes, self.reached(), committed, self.furthest(), self.newest, self.safe, silent, excused, *flags
        )


class Memory(Struct):
    """Holds what a holder that replaces this one must know, besides the shares."""

    lineage: m.Lineage | None = None
    plan: m.ResumePlan | None = None  # the first of the last round that this node took part in
    work: LocalWork | None = None
    status: m.SafeStatus = field(default_factory=m.SafeStatus)
    stored_at: float = 0.0
    cost_s: float | None = None
    has_diverged: bool = False
    last_finite: CheckpointId | None = None  # as in the root's last word
    multiples: list[CheckpointId] = []  # saves that --checkpoint-keep-every keeps, until they are stored


class Round:
    """Records this node's part in one round."""

    def __init__(self, began: m.RoundBegan) -> None:
        self.began, self.key = began, began.key
        self.roster: m.RoundNodes | None = None
        self.plans: dict[int, m.ResumePlan] = {}  # the first, and the latest few
        self.synced = 0  # the number of the root's last word
        self.whole_serial = 0
        self.due_was_called = False
        self.succeeded = self.over = False


class HolderState:
    def __init__(self, settings: m.Settings, tasks: Tasks, memory: Memory) -> None:
        self.settings, self.tasks, self.memory = settings, tasks, memory
        self.holdings = Holdings(tasks, memory.multiples)
        self.round: Round | None = None
        self.running_root: Endpoint | None = None  # the agent of group rank 0, while any round runs
        self.leaving = False
        self.faults = Faults()  # of the rounds in which this holder was the root
        self.stored_elsewhere: CheckpointId | None = None  # in a folder that this node does not see
        self.keeps_claim = False  # it is this node that shows the folder that the run is alive
        self.serve: Callable[[m.PeerRequest], Awaitable[Any]]
        self._folders: dict[str, FolderRules] = {}
        self._said: set[str] = set()

    @property
    def is_running(self) -> bool:
        return bool(self.round and not self.round.over)

    @property
    def members(self) -> list[m.HolderNode]:
        return self.memory.plan.members if self.memory.plan else []

    @property
    def own(self) -> m.HolderNode:
        """Return this holder, as others reach it if it has been in a round."""
        found = (peer for peer in self.members if peer.node == self.settings.node)
        return next(found, m.HolderNode(self.settings.node, self.settings.writer.host, Endpoint("", 0)))

    def folder(self, first_run: str) -> FolderRules:
        settings = self.settings
        key = "" if settings.folder else first_run
        if key not in self._folders:
            path = settings.folder or posixpath.join(
                settings.default_parent, f"{DEFAULT_PREFIX}{key}".encode()
            )
            self._folders[key] = FolderRules(self.tasks, Place(path), settings.writer)
        return self._folders[key]

    def place_of(self, checkpoint: CheckpointId, lineage: m.Lineage) -> Place:
        """Return the folder to read the checkpoint from, which is another run's at the start of a branch."""
        folder, branch = self.folder(lineage.first_run), lineage.run.branch
        return folder.start_of(branch) if branch and branch.start == checkpoint else folder.place

    def say(self, text: str) -> None:
        self.tasks.tell(m.Notify(text))

    def say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self.say(text)

    def note_non_finite(self, checkpoint: CheckpointId, what: str) -> None:
        """Tell of the first checkpoint that is not finite, and of no other until one has been finite again."""
        if what and not self.memory.has_diverged:
            self.tasks.tell(m.Diverged(checkpoint.step, describe_non_finite(checkpoint.step, what)))
        self.memory.has_diverged = bool(what)

    def may_say_again(self, topic: str) -> None:
        self._said.discard(topic)

    def set_status(self, status: m.SafeStatus) -> None:
        memory = self.memory
        if status.stored != memory.status.stored:
            memory.stored_at = self.tasks.now
        if memory.work and memory.plan and memory.lineage == memory.plan.lineage:
            memory.work.safe = newest(memory.work.safe, status.safe)
        if status != memory.status:
            memory.status = status
            self.show_status()

    def show_status(self) -> None:
        if lineage := self.memory.lineage:
            self.tasks.tell(m.ShowStatus(self.memory.status, self.folder(lineage.first_run).root))

    async def while_in(self, round: Round, condition: Condition, timeout_s: float = math.inf) -> bool:
        """Wait for the condition, but no longer than the round lasts."""
        await self.tasks.until(lambda: round.over or condition(), timeout_s)
        return bool(condition())

    async def enter(self, key: m.RoundKey) -> Round:
        """Return that round, which another node may have begun a moment before this one."""
        await self.tasks.until(
            lambda: self.round and self.round.key[0] == key[0] and self.round.key >= key, _ENTER_WAIT_S
        )
        if not self.round or self.round.key != key or self.round.over:
            raise Unavailable(f"node {self.settings.writer.host} is not in round {key[1]}")
        return self.round

    async def call(
        self, peer: m.HolderNode, request: m.PeerRequest, reply_type: Any = None, silence_s: float = SILENCE_S
    ) -> Any:
        if peer.node == self.settings.node:
            return await self.serve(request)
        return await self.tasks.do(Call(peer, request, reply_type, silence_s))

    async def find_holder(self, agent: m.HolderNode, start: bool, silence_s: float) -> m.HolderNode:
        if not (port := await self.tasks.do(FindHolder(agent, start, silence_s))):
            raise m.Gone(f"node {agent.name} has no checkpoint holder")
        return m.HolderNode(agent.node, agent.name, Endpoint(agent.endpoint.host, port))

    async def survey(
        self, peers: Iterable[m.HolderNode], silence_s: float, request: m.TakeInventory | None = None
    ) -> Survey:
        peers, request = list(peers), request or m.TakeInventory()
        replies = await self.tasks.each(self.call(peer, request, m.Inventory, silence_s) for peer in peers)
        answers = list(zip(peers, replies, strict=True))
        return Survey(
            {peer: reply for peer, reply in answers if isinstance(reply, m.Inventory)},
            [peer for peer, reply in answers if not isinstance(reply, m.Inventory | m.Gone)],
        )

    async def survey_agents(self, agents: Iterable[m.HolderNode], start: bool = False) -> Survey:
        """Survey the holders of nodes whose holders' ports are not known."""
        agents, silence_s = list(agents), SILENCE_S if start else OUTSIDER_SILENCE_S
        found = await self.tasks.each(self.find_holder(agent, start, OUTSIDER_SILENCE_S) for agent in agents)
        survey = await self.survey((each for each in found if isinstance(each, m.HolderNode)), silence_s)
        for agent, each in zip(agents, found, strict=True):
            if isinstance(each, CheckpointError) and not isinstance(each, m.Gone):
                survey.silent.append(agent)
        return survey


def raise_first(results: Iterable[object]) -> None:
    for result in results:
        if isinstance(result, CheckpointError):
            raise result
