"""One node's holder: the real `HolderRules`, with the driver's work done in virtual time."""

import itertools
import math

import msgspec

from elaunch.agent.checkpoints.rules import commands as c
from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.holder import HolderRules, Snapshot
from elaunch.checkpoint.commands import call_repository
from elaunch.checkpoint.records import Blob, CheckpointError, Damaged, RankShare, Unavailable, pickle_name
from elaunch.checkpoint.repository import Repository
from elaunch.checkpoint.rules.folder import STALL_S, CallStorage
from elaunch.checkpoint.rules.tasks import settled

SIZE = 4096


def data_of(checkpoint, rank):
    return f"rank {rank} of {checkpoint}".encode()


def share_of(rank, is_poisoned=False):
    return RankShare(rank, (Blob(pickle_name(rank), SIZE),), non_finite="NaN" * is_poisoned)


def write_arguments(checkpoint, run, rank, is_poisoned=False):
    return checkpoint, run, share_of(rank, is_poisoned), lambda _: [data_of(checkpoint, rank)]


class Holder:
    """It outlives its agent's part in the job, until the last save is stored."""

    def __init__(self, agent, settings):
        self.agent, self.world, self.settings = agent, agent.world, settings
        self.rules = HolderRules(settings, self.world.now)
        self.alive = True
        self.buffers = {}  # by id: the checkpoint and the rank that each holds, or None
        self.damaged = set()
        self.most_buffers = math.inf
        self.scanned_at = 0.0
        self._ids = itertools.count()
        self._wake_at = math.inf
        self.world.after(0, self.turn)
        self._answering = {}  # the calls that wait for this holder, each with the function that breaks it

    def run(self, work, then=None):
        async def finish():
            outcome = await settled(work)
            if then:
                self.world.after(0, then, outcome)

        self.rules.tasks.start(finish())
        self.turn()

    def turn(self):
        if not self.alive or self.agent.frozen:
            return
        world, rules = self.world, self.rules
        for order in rules.tasks.advance(world.now):
            if world.transcript is not None:
                world.note(f"{self.agent.name} holder", _describe(order.command), ">")
            self._carry_out(rules, order)
        if rules.tasks.wake_at < self._wake_at or self._wake_at <= world.now:
            self._wake_at = rules.tasks.wake_at
            if self._wake_at < math.inf:
                world.at(self._wake_at, self._wake, self._wake_at)

    def replace(self):
        """Start a new holder from the dead one's journal."""
        snapshot = msgspec.msgpack.decode(msgspec.msgpack.encode(self.rules.snapshot()), type=Snapshot)
        snapshot.shares = [held for held in snapshot.shares if self.holds(held.share)]
        self.buffers = {held.buffer.id: self.buffers[held.buffer.id] for held in snapshot.shares}
        self.rules = HolderRules(self.settings, self.world.now, snapshot)
        self._break_calls(m.Unanswered("its holder died"))

    def end(self):
        self.alive = False
        self._break_calls(m.Gone("it is gone") if self.agent.powered else None)

    def holds(self, share):
        return self.buffers.get(share.buffer.id) == (share.checkpoint, share.rank)

    def fill(self, buffer, checkpoint, rank):
        self.buffers[buffer.id] = checkpoint, rank
        self.damaged.discard(buffer.id)

    def intact(self, checkpoint, rank):
        held = self.rules.state.holdings.get(checkpoint, rank)
        return bool(held and self.holds(held.share) and held.buffer.id not in self.damaged)

    def reaches(self, other):
        return other.agent.powered and not (
            self.agent.peer_cuts or other.agent.peer_cuts or other.agent.frozen
        )

    def _wake(self, planned_at):
        if planned_at == self._wake_at:
            self.turn()

    def _finish(self, rules, order, result):
        if rules is self.rules and not order.done:
            if self.world.transcript is not None and isinstance(result, CheckpointError):
                self.world.note(
                    f"{self.agent.name} holder", f"{_describe(order.command)[:60]}: {result!r}", "<"
                )
            order.finish(result)
            self.turn()

    def _later(self, delay_s, rules, order, work):
        """Do the work after that time, once this node is awake."""
        if not self.alive or rules is not self.rules:
            return
        if delay_s is not None or self.agent.frozen:
            wait_s = self.agent.frozen_until - self.world.now + 0.001 if delay_s is None else delay_s
            self.world.after(max(0, wait_s), self._later, None, rules, order, work)
            return
        try:
            result = work()
        except CheckpointError as error:
            result = error
        self._finish(rules, order, result)

    def _carry_out(self, rules, order):
        world, command = self.world, order.command
        kind, quick_s = type(command), 0.01 * world.rng.random()
        if kind is c.Call:
            self._call(rules, order, world.holder_of(command.peer))
        elif kind is CallStorage:
            self._in_storage(rules, order, command, lambda: command)
        elif kind is c.Write:
            self._in_storage(rules, order, command, lambda: self._as_storage_call(command))
        elif kind is c.FindHolder:
            other = world.holder_of(command.agent)
            if self.reaches(other):
                self._later(
                    quick_s, rules, order, lambda: 1 if other.agent.alive else m.Gone("its agent is gone")
                )
            else:
                self._later(command.silence_s, rules, order, lambda: m.Unanswered("its agent is silent"))
        elif kind is c.ReadOthers:
            self._later(quick_s, rules, order, self.agent.read_others)
        elif kind is c.Allocate:
            self._later(quick_s, rules, order, self._allocate)
        elif kind is c.Free:
            del self.buffers[command.buffer.id]
        elif kind is c.Check:
            self._later(quick_s, rules, order, lambda: self._check(command.share))
        elif kind is c.Inspect:
            self._later(quick_s, rules, order, lambda: self._inspect(command.share))
        elif kind is c.Load:
            self.buffers[command.share.buffer.id] = None
            self._in_storage(rules, order, command, lambda: self._load(command))
        elif kind is c.Download:
            self.buffers[command.share.buffer.id] = None
            self._later(world.copy_s * world.rng.random(), rules, order, lambda: self._download(command))
        else:
            self.agent.take_notice(command)

    def _allocate(self):
        if len(self.buffers) >= self.most_buffers:
            return None
        self.buffers[id := next(self._ids)] = None
        return c.Buffer(id, SIZE)

    def _check(self, share):
        if not self.holds(share):
            raise Unavailable("its memory has been used again")
        if share.buffer.id in self.damaged:
            raise Damaged("it is damaged in memory")

    def _inspect(self, share):
        if not self.holds(share):
            raise Unavailable("its memory has been used again")
        return share_of(share.rank, self.world.is_poisoned(share.checkpoint, share.rank)).info

    def _load(self, load):
        def read_share(repository):
            repository.read_share(load.record)
            self.fill(load.share.buffer, load.share.checkpoint, load.share.rank)

        return CallStorage(load.place, read_share, ())

    def _download(self, command):
        source, share = self.world.holder_of(command.source), command.share
        if not (source.alive and self.reaches(source)):
            raise m.Unanswered("its source is silent")
        if not (held := source.rules.state.holdings.get(share.checkpoint, share.rank)):
            raise Unavailable("its source no longer has it")
        source._check(held.share)
        self.fill(share.buffer, share.checkpoint, share.rank)

    def _as_storage_call(self, write):
        self._check(write.share)
        checkpoint, rank = write.share.checkpoint, write.share.rank
        arguments = write_arguments(checkpoint, write.run, rank, self.world.is_poisoned(checkpoint, rank))
        return CallStorage(
            write.place, Repository.write_again if write.again else Repository.write, arguments
        )

    def _in_storage(self, rules, order, command, make_call):
        world = self.world
        storage = world.storage_at(command.place, self)
        stall_s, scanned_at = getattr(command, "stall_s", STALL_S), self.scanned_at

        def work():
            call = make_call()
            if call.method is Repository.scan:
                self.scanned_at = world.now
            world.promises.scanned_at = scanned_at
            return call_repository(storage, call)

        if storage.hangs:
            self._later(stall_s, rules, order, lambda: Unavailable("it hangs"))
        else:
            self._later(world.storage_s * world.rng.random(), rules, order, work)

    def _call(self, rules, order, other):
        world, command = self.world, order.command

        def answer(result):
            other._answering.pop(order, None)
            if not other.agent.peer_cuts and not self.agent.peer_cuts and result is not None:
                world.send(self._finish, rules, order, result[0])

        def deliver():
            if not self.reaches(other):
                return
            if not other.alive:
                answer([m.Gone("it is gone")])
                return
            other._answering[order] = answer
            other.run(other.rules.serve(command.request), lambda result: answer([result]))

        def watch():
            if not order.done and self.alive and rules is self.rules:
                if order in other._answering and self.reaches(other):
                    world.after(command.silence_s, watch)
                else:
                    self._finish(rules, order, m.Unanswered(f"node {command.peer.name} does not answer"))

        world.send(deliver)
        world.after(command.silence_s, watch)

    def _break_calls(self, error):
        for answer in list(self._answering.values()):
            answer(error and [error])


def _describe(command):
    if isinstance(command, CallStorage):
        return f"{command.method.__name__}{command.arguments[:1] if command.method is not Repository.put_claim else ''}"
    if isinstance(command, c.Call):
        return f"call {command.peer.name}: {command.request!r:.300}"
    return repr(command)[:300]
