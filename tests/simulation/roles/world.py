"""A job of roles in virtual time.

The board, its replication and each node's seats are the real rules. The job's rounds, the network and the units'
agents are models. A round's end is as the protocol promises: the others go on without a node only after its lease.
"""

import heapq
import itertools
import math
from functools import partial

from elaunch import codec
from elaunch.agent.job_store.replication import AnyOrder, Outbox, Sequencer, Write
from elaunch.launcher.roles.rules import decisions, seats
from elaunch.launcher.roles.rules import records as r
from elaunch.launcher.roles.rules.replica import BoardReplica, change_of
from elaunch.rendezvous.protocol.records import Failure, Verdict
from elaunch.store import requests

LEASE_S, LINGER_S, TICK_S, GO_AHEAD_S = 5.0, 8.0, 0.5, 0.25


class World:
    def __init__(self, spec, rng, checks, transcript):
        self.spec, self.rng, self.checks, self.transcript = spec, rng, checks, transcript
        self.now, self.round = 0.0, -1
        self.nodes, self.members = [], []
        self.runs = {}  # by unit and generation
        self.loses_messages = rng.random() < 0.5
        self._queue, self._numbers = [], itertools.count()

    def log(self, text):
        if self.transcript is not None:
            self.transcript.append(f"{self.now:8.3f} {text}")

    def after(self, delay_s, action):
        heapq.heappush(self._queue, (self.now + delay_s, next(self._numbers), action))

    def run_until(self, time, condition=lambda: False):
        while self._queue and self._queue[0][0] <= time and not condition():
            self.now, _, action = heapq.heappop(self._queue)
            action()
        self.now = self.now if condition() else time

    def send(self, source, target, action):
        """Delivers a message soon, late, twice or never."""

        def arrive():
            if source is target or (source.is_up and target.is_up and not (source.is_cut or target.is_cut)):
                action()

        luck = self.rng.random() if self.loses_messages and source is not target else 1
        if luck > 0.03:
            self.after(self.rng.uniform(0.0005, 0.005), arrive)
        if 0.02 < luck < 0.06:
            self.after(self.rng.uniform(0, 1.5), arrive)

    def add_node(self, gpus):
        self.nodes.append(node := Node(self, f"n{len(self.nodes)}", gpus))
        self.after(self.rng.uniform(0, 0.5), self.regroup)
        return node

    def regroup(self):
        """Seals a round if the nodes have changed, and no member that is cut off may still hold its lease."""
        present = [node for node in self.nodes if node.is_up and not node.is_cut]
        leased = [node.leased_until for node in self.members if node.is_up and node.is_cut]
        if max(leased, default=0) >= self.now:
            self.after(max(leased) - self.now + 0.01, self.regroup)
            return
        members = [node for node in self.members if node in present]
        members = (members + [node for node in present if node not in members])[: self.spec.max_nodes]
        if members and members != self.members:
            self.seal(members)

    def seal(self, members):
        self.round, self.members = self.round + 1, members
        self.log(f"round {self.round}: {[node.id for node in members]}")
        for node in members:
            node.leased_until = self.now + LEASE_S
            self.after(
                self.rng.uniform(0, 0.05), lambda node=node, round=self.round: node.enter(round, members)
            )


class Node:
    def __init__(self, world, id, gpus):
        self.world, self.id = world, id
        self.is_up, self.is_cut, self.leased_until = True, False, -math.inf
        self.info = r.NodeInfo(id, id, id, gpus, len(world.nodes))
        self.replica, self.outbox = BoardReplica(r.Board.of(world.spec, 0), self.info), Outbox(id)
        self.seats, self.agents = seats.NodeSeats(id, LINGER_S), {}
        self.members, self.sequencer = [], None
        self._order, self._acks, self._sent_batch, self._seen_changes = None, [], None, 0
        world.after(TICK_S, self._tick)

    @property
    def board(self):
        return self.replica.board

    def enter(self, round, members):
        if self.is_up and not self.is_cut and round > self.replica.round:
            self.replica.round, self.members, self._order = round, members, None
            self.sequencer = Sequencer(self.replica, len(members)) if members[0] is self else None
            self._stay()
            self._lead()
            self._send_batch(again=True)

    def die(self):
        self.is_up = False
        for agent in list(self.agents.values()):
            agent.end(None)
        self.world.after(0.6, self.world.regroup)

    def submit(self, operation):
        self.world.log(f"{self.id} submits {operation}")
        self.outbox.add(operation if isinstance(operation, Write) else change_of(operation))
        self._send_batch()

    def write(self, key):
        self.submit(Write(codec.encode(requests.Add(key, 1))))

    def leave(self):
        self.seats.is_leaving = True
        self.submit(r.Leaving(self.id))
        self.advance()

    def advance(self):
        for command in list(self.seats.advance(self.board, self.world.now)):
            match command:
                case seats.Start(unit, seat):
                    self.agents[seat.id] = agent = Agent(self, unit, seat)
                    self.world.checks.started(agent)
                case seats.Stop(seat):
                    self.world.checks.stopped(self.agents[seat])
                    self.agents[seat].stop()
                case seats.Kill(seat):
                    self.agents[seat].end(r.Exited(seat, "killed"))
                case seats.EndRound(seat, round):
                    self.world.checks.stopped(agent := self.agents[seat])
                    self.world.after(self.world.rng.choice([0.01, 0.3, 3]), partial(agent.end_round, round))
                case seats.OpenSite(site):
                    self.submit(r.Opened(site.id, r.Ports(1, 2, 3), site.stores_wanted))
                case r.Exited():
                    self.submit(command)
        for unit, seat in self.board.seats():
            if (agent := self.agents.get(seat.id)) and agent.awaits_go is not None and not agent.is_ending:
                is_overdue = self.world.now > agent.began_at + GO_AHEAD_S
                if seats.may_start_workers(self.board, unit, seat, agent.awaits_go, is_overdue):
                    agent.go()

    def _stay(self):
        if self in self.world.members and not self.is_cut:
            self.leased_until = self.world.now + LEASE_S
        if self.world.now < self.seats.kill_at or not self.agents:
            self.seats.stay(self.leased_until)
            self.world.after(max(0, self.seats.kill_at - self.world.now), self._fence)

    def _fence(self):
        if self.world.now >= self.seats.kill_at:
            for agent in list(self.agents.values()):
                agent.end(r.Exited(agent.seat, "killed"))

    def _tick(self):
        world = self.world
        if not self.is_up:
            return
        world.after(TICK_S, self._tick)
        if self in world.members:
            self.enter(world.round, world.members)
        self._stay()
        self.advance()
        if self.seats.is_leaving and not self.agents:
            self.die()
            return
        if self.sequencer and self.replica.round == world.round and not self.outbox.batch():
            for id, node in self.board.nodes.items():
                has_ended = not world.nodes[int(id[1:])].is_up and not self.is_cut
                if node.absent_since_s is not None and has_ended and world.rng.random() < 0.5:
                    self.submit(r.Gone(id))
            if decisions.due_at_s(self.board) <= world.now and not self.board.final_outcome:
                self.submit(r.Tick())
        self._lead(again=True)
        self._send_batch(again=True)

    def _lead(self, again=False):
        sequencer = self.sequencer
        order = sequencer and sequencer.order(self.world.now)
        if order and (again or order is not self._order):
            self._order, self._acks = order, self._acks if order is self._order else []
            for member in self.members:
                self.world.send(self, member, lambda member=member: member._answer(self, order))

    def _answer(self, lead, order):
        ack = self.is_up and self.replica.answer(codec.decode(codec.encode(order), AnyOrder))
        if ack:
            self.world.send(self, lead, lambda: lead._take_ack(order, ack))
        while self.replica.said:
            self.world.log(f"{self.id} says {self.replica.said.pop(0).text}")
        if self.replica.board_changes != self._seen_changes:
            self._seen_changes = self.replica.board_changes
            self.world.checks.board_changed(self)
            self.advance()

    def _take_ack(self, order, ack):
        if order is self._order and self.sequencer.take([*self._acks, ack]):
            self._order = None
            for member in self.members:
                number = self.sequencer.settled.get(member.id, 0)
                self.world.send(
                    self, member, lambda member=member, number=number: member._settle(order.round, number)
                )
            self._lead()
        elif order is self._order:
            self._acks.append(ack)

    def _send_batch(self, again=False):
        batch = self.outbox.batch()
        if batch and self.members and (again or batch is not self._sent_batch):
            self._sent_batch, lead, round = batch, self.members[0], self.replica.round
            self.world.send(self, lead, lambda: lead._sequence(self, round, batch))

    def _sequence(self, sender, round, batch):
        if self.is_up and self.sequencer and self.sequencer.round == round:
            self.sequencer.submit(batch)
            number = self.sequencer.settled.get(sender.id, 0)
            self.world.send(self, sender, lambda: sender._settle(round, number))
            self._lead()

    def _settle(self, round, number):
        batch = self.outbox.batch()
        if self.is_up and batch and round == self.replica.round and batch.number <= number:
            self.outbox.settle()
            self.world.checks.settled(self, batch)
            self._send_batch()


class Run:
    """One generation of a unit: an ordinary job on the agents that have joined it."""

    def __init__(self, unit):
        self.round, self.restarts, self.agents, self.verdict = unit.round, unit.restarts, [], None
        self.is_stored, self.size = False, 0  # The size is the most agents that it has had.


class Agent:
    def __init__(self, node, unit, seat):
        self.node, self.world, self.seat, self.gpus = node, node.world, seat.id, seat.gpus
        self.unit, self.index, self.generation = unit.name, unit.index, unit.generation
        self.role = node.board.roles[unit.role].spec
        self.is_ending = self.saves = False
        self.awaits_go, self.began_at, self.fresh_starts = (
            None,
            0.0,
            None,
        )  # The last is None while no worker runs.
        self.run = self.world.runs.setdefault((unit.name, unit.generation), Run(unit))
        self.world.log(f"{node.id} starts {unit.name}, generation {unit.generation}, in seat {seat.id}")
        self.world.after(self.world.rng.uniform(0.05, 0.3), self._join)

    @property
    def is_in_round(self):
        least = 1 if self.role.restart == "worker" else self.role.size.smallest
        return self in self.run.agents and not self.is_ending and len(self.run.agents) >= least

    @property
    def has_workers(self):
        return self.is_in_round and self.fresh_starts is not None

    def go(self):
        self.awaits_go, self.fresh_starts = None, self.node.board.fresh_starts
        self.world.checks.workers_started(self)
        if not self.saves and self.world.rng.random() < 0.5:
            self.saves = True
            self.node.submit(r.Saved(self.seat))

    def end_round(self, round):
        if self.is_in_round and self.run.round == round:
            self._next_round(None)

    def fail(self, follower=False):
        """A worker fails, and the unit's own rules restart it or give their verdict."""
        run, role = self.run, self.role
        failure = Failure(self.index, 0, self.node.id, self.node.id, 1, 1, 0, "failed", follower=follower)
        if run.restarts >= role.max_restarts:
            self.decide(Verdict("failed", 1, "its restarts are spent"), failure)
        else:
            run.restarts += 1
            self._next_round(failure)

    def decide(self, verdict, failure=None):
        self.run.verdict = verdict
        for agent in self.run.agents:
            agent.node.submit(r.Decided(agent.seat, self.run.round, verdict, failure))
            agent.fresh_starts = None
            agent.stop()

    def stop(self):
        if not self.is_ending:
            self.is_ending = True
            self.world.after(self.world.rng.choice([0.01, 0.3, 3]), lambda: self.end(r.Exited(self.seat)))

    def end(self, exited):
        if self.node.agents.pop(self.seat, None):
            self.is_ending = True
            self.world.checks.ended(self, exited)
            if self in self.run.agents:
                self.run.agents.remove(self)
                self._next_round(None)
            if exited:
                self.node.seats.agent_ended(self.seat)
                self.node.submit(exited)

    def _join(self):
        if not self.run.agents:  # Once the nodes of a run have left, its id is free for another.
            self.run.verdict = None
        if self.run.verdict and not self.is_ending:
            self.world.after(1, self._join)
        elif not self.is_ending:
            self.run.agents.append(self)
            self.run.size = max(self.run.size, len(self.run.agents))
            self._next_round(None)

    def _next_round(self, failure):
        run = self.run
        for agent in [] if run.verdict else list(run.agents):
            if agent.awaits_go is not None or agent.fresh_starts is not None:
                agent.node.submit(r.RoundOver(agent.seat, run.round, failure))
            agent.awaits_go = agent.fresh_starts = None
            if agent.is_in_round:
                agent.awaits_go, agent.began_at = run.round + 1, self.world.now
                agent.node.submit(r.Began(agent.seat, run.round + 1))
        run.round += not run.verdict
