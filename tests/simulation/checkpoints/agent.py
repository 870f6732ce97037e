"""A node with checkpoints: the simulated agent, with the supervisor's work done in virtual time."""

from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.briefing import Briefing
from elaunch.agent.checkpoints.service import HAND_OVER_S
from elaunch.agent.rules import ReadyToStop, Requested, SaveFirst, Swept
from elaunch.checkpoint.records import CheckpointError
from elaunch.checkpoint.rules.catalog import Request
from elaunch.checkpoint.rules.folder import Place, Writer
from elaunch.endpoints import Endpoint
from elaunch.rendezvous.protocol.messages import JobChanged, StartRound
from tests.simulation.agent import Agent
from tests.simulation.checkpoints.holder import Holder
from tests.simulation.checkpoints.script import Worker

_GATHER_EVERY_S = 0.3
_RESTART_S = 0.3


class CheckpointingAgent(Agent):
    def __init__(self, world, settings, hosts_coordinator):
        super().__init__(world, settings, hosts_coordinator, preflight=False)
        writer = Writer(self.name, None, (Place(b"/full"), Place(b"/rescued")))
        place = (world.folder, b"/checkpoints", world.every_s, world.copies, world.script.grace_s, writer)
        request = Request(keep_every=world.keep_every)
        self.holder = Holder(self, m.Settings(self.id, self.name, "job", world.has_secret, *place, request))
        self.holder.most_buffers = world.most_buffers
        self.briefing = Briefing(self._instruct)
        self.shown = m.SafeStatus()
        self.left_at = None
        self.was_disturbed = False  # its clock may be past deadlines that others waited out
        self._seen, self._held_after, self._others = (0, 0, -2), None, []
        self._waiting = {}  # the instructions that a new holder must be given again

    def as_agent(self):
        return m.HolderNode(self.id, self.name, Endpoint(self.name, 1))

    def read_others(self):
        if self.alive and not self.cuts:
            entries, keys = self.world.coordinator.keys.entries, self.settings.keys
            self._others = [
                a.as_agent() for a in self.world.agents if a is not self and keys.live + a.id in entries
            ]
        return self._others

    def kill_holder(self):
        if self.holder.alive and not self.frozen:
            self.world.note(self.name, "its holder is killed", "!")
            self.holder.replace()
            for instruction in self.briefing.standing.values():
                self._instruct(instruction)
            for instruction, then in list(self._waiting.values()):
                self._instruct(instruction, then) if isinstance(instruction, m.Leave) else then(None)
            if self.briefing.key:
                self.post(Requested("restart", "the holder died"))

    def crash(self, powered=True):
        self.powered = powered if self.holder.alive else self.powered
        super().crash(powered)
        self.holder.end()

    def take_notice(self, notice):
        if isinstance(notice, m.ShowStatus):
            self.shown = notice.status
            self.world.promises.status_shown(self, notice.status)
        elif isinstance(notice, m.DueCalled):
            self.rules.saves_first = True
        elif isinstance(notice, m.Notify):
            self.said.append(notice.text)
        elif isinstance(notice, m.StopJob):
            self.world.after(0, self.post, Requested("stop", notice.why))

    def post(self, event):
        if not isinstance(event, Swept) or not self.alive:
            super().post(event)
            return
        self.briefing.workers_ended(event.report.outcome, self.rules.exit_signal is not None)
        if self.rules.exit_signal is None:
            super().post(event)
            return
        posted = []

        def report(_=None):
            if not posted:
                posted.append(True)
                Agent.post(self, event)

        self._instruct(m.HandOver(self.read_others()), report)
        self.world.after(HAND_OVER_S, report)

    def _instruct(self, instruction, then=None):
        def done(outcome):
            if self._waiting.pop(id(instruction), None):
                then(outcome)

        if then:
            self._waiting[id(instruction)] = instruction, then
        self.holder.run(self.holder.rules.obey(instruction), then and done)

    def _perform(self, command):
        kind = type(command)
        if kind is SaveFirst:
            crew, is_leaving = self.crew, self.rules.exit_signal is not None
            self._instruct(
                m.SaveSoon(True, is_leaving), lambda _: self.crew is crew and self.post(ReadyToStop())
            )
            return
        super()._perform(command)
        if kind is JobChanged:
            job = command.job
            self._held_after = job.round if job.standby and job.standby.verdict else self._held_after
            self.briefing.job_changed(job)
        elif kind is StartRound:
            self._begin_round(command)
        elif command is self.finished:
            self.left_at = self.world.now
            request = self.briefing.leave(command, self.rules.exit_signal is not None)
            self._instruct(request, lambda outcome: self._exit(request, outcome))

    def _begin_round(self, start):
        job, crew, (run, first, last) = start.job, self.crew, self._seen
        self._seen = job.run, first if (run, last + 1) == (job.run, job.round) else job.round, job.round
        self.world.promises.round_began(crew)
        ranks = start.placement.first_worker, self.settings.workers
        self.briefing.round_began(start, ranks, self._seen[1], self._held_after == job.round - 1, ())
        crew.workers = [Worker(crew, self.holder, rank) for rank in range(ranks[0], sum(ranks))]
        for worker in crew.workers:
            self.holder.run(worker.run())
        if start.group_rank == 0:
            self.world.after(0.01, self._gather_roster, job)

    def _gather_roster(self, job):
        world, key = self.world, (job.run, job.round)
        if not self.alive or self.briefing.key != key:
            return
        agents = [world.checks.by_id[member.id] for member in world.checks.members_of(job)]
        if not all(
            a is self or (a.alive and a.briefing.key == key and self.holder.reaches(a.holder)) for a in agents
        ):
            world.after(_GATHER_EVERY_S, self._gather_roster, job)
            return
        count = self.settings.workers
        members = [
            m.HolderNode(a.id, a.name, Endpoint(a.name, 1), (n * count, count)) for n, a in enumerate(agents)
        ]
        others = [each for each in self.read_others() if each.node not in {a.id for a in agents}]
        self.briefing.tell(
            m.RoundNodes(key, members, others, job.size.fit(len(members) + len(others) - 1) > 0)
        )

    def _exit(self, request, outcome):
        if self.holder.alive:
            problem = str(outcome) if isinstance(outcome, CheckpointError) else ""
            self.world.note(self.name, f"exits: {problem or 'all is stored'}", "!")
            self.world.promises.exits(self, request, problem)
            self.holder.end()

    def _thaw(self):
        super()._thaw()
        self.holder.turn()

    def _mend(self, fault):
        super()._mend(fault)
        if fault == "frozen" and not self.alive:
            self.holder.turn()
