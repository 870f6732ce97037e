"""One node: the real `NodeRules` and `Participant`, with the driver's and the session's work done in virtual time."""

import math
import random
import signal

from elaunch.agent.preflight.rules.gate import PreflightGate
from elaunch.agent.preflight.rules.records import PairResult, RunPairTest
from elaunch.agent.rules import Fenced, KillWorkersAt, NodeRules, Ordered, Signalled
from elaunch.rendezvous.protocol.messages import (
    Ask,
    Checked,
    Commit,
    Finished,
    Grant,
    JobChanged,
    KeepAlive,
    KeepLinks,
    PingLinks,
    Prepare,
    Prepared,
    RestartFileSeen,
    Revoke,
    Say,
    SendAnswer,
    StartRound,
    Turn,
    Unwatch,
    Watch,
)
from elaunch.rendezvous.protocol.participant import Participant
from elaunch.rendezvous.protocol.records import Order
from tests.simulation.coordinator import Stream
from tests.simulation.peers import PeerPort
from tests.simulation.workers import Crew

_REQUESTS = frozenset((Grant, KeepAlive, Revoke, Commit))


class Agent:
    def __init__(self, world, settings, hosts_coordinator, preflight):
        self.world, self.settings, self.name = world, settings, settings.name
        self.hosts_coordinator = hosts_coordinator
        gate = PreflightGate(settings, "--preflight", world.preflight_timeout_s) if preflight else None
        self.participant = Participant(settings, random.Random(world.rng.getrandbits(32)), gate)
        self.rules = NodeRules(self.participant, world.script.grace_s)
        self.id = self.participant.record.id
        self.port = PeerPort(self)
        self.clock_rate = 1 + world.drift * world.rng.choice((-1, 1))
        self.alive = True
        self.finished = None
        self.finished_at = math.inf
        self.said = []
        self.crews = []
        self.followed_run = None
        self.healthy = True
        self.health_checks = 0
        self.saw_restart_file = False
        self.joined_with_restart_file = None  # whether it saw the file before it first offered itself
        self.defect = None  # what preflight finds: "slow", "wrong", "cut off" or "mute"
        self.tested_with = []  # for each pass, its partner or None
        self._pass_id = None
        self.requests = self.node_writes = self.received_bytes = 0
        self.rejections = 0
        self.evicted_at = self.frozen_until = -math.inf
        self.frozen = self.cuts = self.peer_cuts = self.flaky = 0  # counts, since faults overlap
        self.refused = False  # whether a cut shows as a refusal or as silence
        self.powered = True  # a dead agent's host refuses connections; a dead host is silent
        self.watches_stall_until = -math.inf
        self.fuse = None  # [commands left, what happens then]
        self.pace = [0.0, 0]  # when the count of turns began, and the count
        self._held_back = []
        self._streams = {}
        self._wake_at = math.inf
        self._ports = 0
        self.keeper_deadline = math.inf

    def __repr__(self):
        return self.name

    @property
    def crew(self):
        return self.crews[-1] if self.crews else None

    @property
    def is_sound(self):
        record = self.participant.record
        return self.alive and record.healthy and not (record.leaving or self.defect or self.world.preflight)

    def clock(self):
        return self.world.now * self.clock_rate

    def world_time_of(self, time):
        """The first moment at which this agent's clock shows that time."""
        moment = time / self.clock_rate
        return moment if moment * self.clock_rate >= time else math.nextafter(moment, math.inf)

    def has_said(self, phrase):
        return any(phrase in text for text in self.said)

    def signal(self, signum=signal.SIGTERM):
        self.post(Signalled(signum))

    def limit_time(self, duration_s):
        """As if it had been started with a --time-limit that ends so long from now."""
        self.world.note(self.name, f"has {duration_s:.1f} s left", "!")
        self.rules._time_limit_at = self.clock() + duration_s
        self.when_awake(self.turn)

    def order(self, action):
        """As elaunchctl does, once this node has heard that the job stands by."""
        if (job := self.participant.run.job) and job.standby:
            self.world.checks.orders.add((job.run, job.round, action))
            self.post(Ordered(Order(job.run, job.round, action, "an operator asked")))

    def look_for_restart_file(self):
        if self.saw_restart_file != self.world.restart_file:
            self.saw_restart_file = self.world.restart_file
            self.post(RestartFileSeen(self.saw_restart_file))

    def look_if_idle(self):
        if self.rules.stage == "idle":
            self.look_for_restart_file()

    def crash(self, powered=True):
        if self.alive:
            self.world.note(self.name, "is killed" if powered else "loses power", "!")
            self.powered = powered
            self._end()

    def freeze(self, duration_s):
        self.frozen_until = max(self.frozen_until, self.world.now + duration_s)
        self._impair("frozen", "freezes", duration_s)

    def cut_from_coordinator(self, duration_s):
        self._impair("cuts", "is cut off from the coordinator", duration_s)

    def cut_from_peers(self, duration_s):
        self._impair("peer_cuts", "is cut off from its peers", duration_s)

    def reject_from_peers(self, duration_s, notices=True):
        self._impair("rejections", "is rejected by its peers' firewall", duration_s)
        self.port.reject(notices)

    def reject_from_everything(self, duration_s, notices=True):
        self.refused = True
        self.cut_from_coordinator(duration_s)
        self.reject_from_peers(duration_s, notices)

    def isolate(self, duration_s):
        self.cut_from_coordinator(duration_s)
        self.cut_from_peers(duration_s)

    def lose_messages(self, duration_s):
        self._impair("flaky", "loses requests and replies", duration_s)

    def stall_watches(self, duration_s):
        """They stay open and silent, and then break."""
        self.world.note(self.name, f"its watches stall for {duration_s:.1f} s", "!")
        self.watches_stall_until = max(self.watches_stall_until, self.world.now + duration_s)
        self.world.after(duration_s, self._break_watches)

    def post(self, event):
        if self.frozen:
            self._held_back.append((self._take, event))
        elif self.alive:
            self._take(event)
            self.turn()

    def when_awake(self, action, *args):
        if self.frozen:
            self._held_back.append((action, *args))
        elif self.alive:
            action(*args)

    def turn(self):
        world = self.world
        turn = Turn(self.clock())
        self.rules.advance(turn)
        world.checks.turned(self, turn)
        for command in turn.commands:
            if self.fuse:
                self._burn_fuse()
            if self.frozen:
                self._held_back.append((self._perform, command))
            elif self.alive:
                self._perform(command)
        if turn.wake_at != self._wake_at:
            self._wake_at = turn.wake_at
            if turn.wake_at < math.inf:
                world.at(self.world_time_of(turn.wake_at), self._wake, turn.wake_at)

    def _take(self, event):
        if self.world.transcript is not None:
            self.world.note(self.name, event, "<")
        self.rules.take(event, self.clock())

    def _wake(self, planned_at):
        if planned_at == self._wake_at and self.alive and not self.frozen:
            self.turn()

    def _burn_fuse(self):
        self.fuse[0] -= 1
        if self.fuse[0] < 0:
            action, self.fuse = self.fuse[1], None
            action()

    def _perform(self, command):
        world, kind = self.world, type(command)
        if world.transcript is not None:
            world.note(self.name, command, ">")
        if kind in _REQUESTS:
            self.requests += 1
            world.send(world.coordinator.receive, self, command, world.now + command.timeout_s, self.requests)
        elif kind is Ask:
            self.port.ask(command)
        elif kind is SendAnswer:
            self.port.send_answer(command)
        elif kind is KeepLinks:
            self.port.keep_links(command.members)
        elif kind is PingLinks:
            self.port.ping()
        elif kind is JobChanged:
            self.followed_run = command.job.run
        elif kind is Say:
            self.said.append(command.text)
        elif kind is Watch:
            self._streams[command.prefix] = Stream(self, command)
        elif kind is Unwatch:
            self._streams.pop(command.watch.prefix).close()
        elif kind is Prepare:
            checked = command.check_health and world.script.health_check_s is not None
            world.after(world.script.health_check_s if checked else 0.001, self._prepared, checked)
        elif kind is RunPairTest:
            self._test_pair(command)
        elif kind is StartRound:
            self._pass_id = None
            crew = Crew(self, command)
            if self.keeper_deadline <= world.now:  # the agent froze just before it started them
                crew.told, crew.alive = True, False
                world.after(0, self.post, Fenced())
            world.checks.round_started(self, crew)
            self.crews.append(crew)
        elif kind is KillWorkersAt:
            self.keeper_deadline = command.deadline
            if command.deadline < math.inf:
                world.at(
                    max(world.now, self.world_time_of(command.deadline)),
                    self._fence_by_keeper,
                    command.deadline,
                )
        elif kind is Finished:
            self.finished, self.finished_at = command, world.now
            world.checks.finished(self, command)
            self._end()
        else:
            self.crew.obey(command)

    def _fence_by_keeper(self, deadline):
        """The keeper is another process, so it acts while the agent is frozen."""
        if deadline == self.keeper_deadline and self.alive and self.crew and self.crew.alive:
            self.crew.told = self.crew.killed = True
            self.crew.die()
            self.post(Fenced())

    def _prepared(self, checked):
        self.health_checks += checked
        self._ports += 2
        self.look_for_restart_file()
        if self.joined_with_restart_file is None:
            self.joined_with_restart_file = self.saw_restart_file
        healthy = self.healthy or not checked
        self.post(Prepared(self.name, 1, self._ports, self._ports + 1, self.hosts_coordinator, healthy))

    def _test_pair(self, order):
        self.world.checks.test_began(self)
        agents = [self.world.checks.by_id[node.id] for node in order.pair]
        partner = next((agent for agent in agents if agent is not self), None)
        defects, self._pass_id = {agent.defect for agent in agents}, order.pass_id
        self.tested_with.append(partner)
        result = PairResult(order.pass_id, 2.0 if "slow" in defects else self.world.rng.uniform(0.1, 0.5))
        if self.defect == "wrong":
            result = PairResult(order.pass_id, 0.1, "its sum is wrong", local=True)
        elif partner and ("cut off" in defects or any(a.peer_cuts or not a.alive for a in agents)):
            result = PairResult(order.pass_id, 3.0, f"it cannot reach {partner.name}")
        if self.defect != "mute":
            self.world.after(result.seconds, self.when_awake, self._end_test, result)

    def _end_test(self, result):
        if result.pass_id == self._pass_id:
            self.post(Checked(result))

    def _impair(self, fault, what, duration_s):
        self.world.note(self.name, f"{what} for {duration_s:.1f} s", "!")
        setattr(self, fault, getattr(self, fault) + 1)
        self.world.after(duration_s, self._mend, fault)

    def _mend(self, fault):
        setattr(self, fault, getattr(self, fault) - 1)
        if fault == "frozen" and not self.frozen and self.alive:
            self._thaw()

    def _thaw(self):
        """What piled up is taken in one batch, unless a timer comes first."""
        world = self.world
        world.note(self.name, "wakes", "!")
        held_back, self._held_back = self._held_back, []
        for action, *args in held_back:
            if action == self._perform:
                self.when_awake(action, *args)
        if world.rng.random() < 0.5:
            self.when_awake(self.turn)
        for action, *args in held_back:
            if action != self._perform:
                self.when_awake(action, *args)
        self.when_awake(self.turn)

    def _break_watches(self):
        for stream in self._streams.values():
            stream.snap()

    def _end(self):
        self.alive = False
        self.port.close()
        while self._streams:
            self._streams.popitem()[1].close()
        if self.crew:
            self.crew.die()
        if self.hosts_coordinator:
            self.world.after(0.1 if self.finished else 0, self.world.coordinator.lose_host)
