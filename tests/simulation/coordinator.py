"""The coordinator and the network in front of it: the real `Keyspace`, with delays, losses and outages."""

import copy
import math

from elaunch.rendezvous.coordinators.contract import Txn, Unreachable
from elaunch.rendezvous.coordinators.keyspace import Keyspace
from elaunch.rendezvous.protocol.messages import RETRY_S, Changed, Commit, Grant, KeepAlive, Replied

EXPIRY_LAG_S = 0.5  # etcd ends leases up to this late
LATE_COMMIT_S = 4.0


def size_of(entries):
    return sum(len(entry.key) + len(entry.value or b"") for entry in entries)


class CompactableKeyspace(Keyspace):
    def compact(self):
        """Up to a write by another user of the cluster."""
        self.revision += 1
        self._history.clear()

    def copy(self):
        """Its data, without history or watchers."""
        other = CompactableKeyspace()
        for name in ("revision", "entries", "leases", "_lease_of", "_sorted_keys", "_expiries", "_bytes"):
            value = getattr(self, name)
            setattr(other, name, copy.deepcopy(value) if name == "leases" else copy.copy(value))
        return other


class Coordinator:
    def __init__(self, world):
        self.world = world
        self.outages = 0
        self.hosted = not world.settings.embedded
        self.compacting = self.full = 0
        self.streams = {}
        self.requests = 0
        self._sweep_at = math.inf
        self._open(1)

    def reachable_by(self, agent):
        return self.hosted and not (self.outages or agent.cuts)

    def go_down(self, duration_s):
        """As when etcd has no quorum: nothing expires meanwhile, and a new leader renews every lease."""
        self.world.note("coordinator", f"is down for {duration_s:.1f} s", "!")
        self.outages += 1
        self.world.after(duration_s, self._come_up)

    def lose_host(self):
        self.world.note("coordinator", "is gone with its host", "!")
        self.hosted = False
        self.break_watches()

    def come_back_empty(self):
        self.world.note("coordinator", "starts empty", "!")
        self.hosted = True
        self.world.checks.coordinator_emptied()
        self._open(self.keys.revision + 1000)
        self.break_watches()

    def restore(self, keys, down_s, other_writes=0):
        """Stops, and starts from a copy. Other users of the cluster may then push its revision up."""

        def start():
            self.world.note("coordinator", "starts from a copy", "!")
            self.keys, keys.revision = keys, keys.revision + other_writes
            self.world.checks.coordinator_restored(keys.entries.values())
            keys.watch("", keys.revision, self.world.checks.keys_changed)

        self.break_watches()
        self.world.after(down_s, start)
        self.go_down(down_s)

    def change_leaders(self, duration_s):
        """Each new leader of etcd renews every lease, so none ends meanwhile."""
        self.world.note("coordinator", f"changes its leader for {duration_s:.1f} s", "!")
        for second in range(math.ceil(duration_s)):
            self.world.after(second, lambda: self.keys.renew_all(self.world.now))

    def fill(self, duration_s):
        self.world.note("coordinator", f"is over its quota for {duration_s:.1f} s", "!")
        self.full += 1
        self.world.after(duration_s, self._make_room)

    def compact(self, duration_s):
        """Breaks every watch, and for a while keeps no history from which to resume."""
        self.world.note("coordinator", f"compacts for {duration_s:.1f} s", "!")
        self.compacting += 1
        self.break_watches()
        self.world.after(duration_s, self._stop_compacting)

    def break_watches(self):
        for stream in self.streams:
            stream.snap()

    def receive(self, agent, request, deadline, number):
        world = self.world
        self.requests += 1
        if not self.reachable_by(agent):
            self._fail(agent, request, deadline if self.hosted and not agent.refused else world.now)
        elif agent.flaky and world.rng.random() < 0.4:
            fate = world.rng.choice(("loses its reply", "loses its reply", "lands late", "is lost"))
            world.note(agent.name, f"a {type(request).__name__} {fate}", "!")
            self._fail(agent, request, world.rng.choice((world.now, world.now, deadline)))
            if fate == "loses its reply":
                self._carry_out(agent, request, number)
            elif fate == "lands late":
                world.after(
                    LATE_COMMIT_S * world.rng.random(), self._land_late, self.keys, agent, request, number
                )
        else:
            world.send(agent.post, self._carry_out(agent, request, number))

    def _fail(self, agent, request, time):
        self.world.at(max(time, self.world.now) + 0.001, agent.post, Replied(request, error="no answer"))

    def _land_late(self, keys, agent, request, number):
        if keys is self.keys and self.hosted and not self.outages:
            self._carry_out(agent, request, number)

    def _carry_out(self, agent, request, number):
        keys, now, kind = self.keys, self.world.now, type(request)
        if kind is KeepAlive:
            return Replied(request, keys.keep_alive(request.lease, now))
        if self.full and (kind is Grant or (kind is Commit and request.txn.puts)):
            return Replied(request, error="database space exceeded", over_quota=True)
        if kind is Commit:
            self.world.checks.writer = (agent, number)
            try:
                result = keys.commit(request.txn)
                agent.received_bytes += size_of(result.entries)
                return Replied(request, result)
            except Unreachable as error:
                return Replied(request, error=str(error))
        if kind is Grant:
            keys.grant(request.lease, request.ttl_s, now)
            self._sweep_by(now + request.ttl_s)
        else:
            self.world.checks.revoking(agent, keys.leases.get(request.lease))
            keys.revoke(request.lease)
        return Replied(request)

    def _open(self, revision):
        self.keys = CompactableKeyspace(revision)
        self.keys.watch("", revision, self.world.checks.keys_changed)

    def _come_up(self):
        self.outages -= 1
        if not self.outages:
            self.world.note("coordinator", "is back", "!")
            self.keys.renew_all(self.world.now)
            self._sweep(self._sweep_at)

    def _make_room(self):
        self.full -= 1

    def _stop_compacting(self):
        self.compacting -= 1

    def _sweep_by(self, time):
        if time < self._sweep_at:
            self._sweep_at = time
            lag_s = max(0, self.world.rng.uniform(-EXPIRY_LAG_S, EXPIRY_LAG_S))
            self.world.at(time + lag_s, self._sweep, time)

    def _sweep(self, planned_at):
        if planned_at == self._sweep_at:
            self._sweep_at = math.inf
            if self.hosted and not self.outages:
                self._sweep_by(self.keys.expire(self.world.now))


class Stream:
    """One watch, run as the driver runs it: a snapshot, the changes in order, and anew after any break."""

    def __init__(self, agent, watch):
        self.agent, self.watch, self.world = agent, watch, agent.world
        self._coordinator = agent.world.coordinator
        self._coordinator.streams[self] = None
        self._attempt = 0
        self._keys = None
        self._last_arrival = -math.inf
        self.world.send(self._read, 0)

    def close(self):
        del self._coordinator.streams[self]
        self._detach()

    def snap(self):
        self._detach()
        self.world.after(RETRY_S * (1 + self.world.rng.random()), self._read, self._attempt)

    def _detach(self):
        self._attempt += 1
        if self._keys:
            self._keys.unwatch(self._changed)
            self._keys = None

    def _read(self, attempt):
        if attempt != self._attempt:
            return
        if not self._coordinator.reachable_by(self.agent) or self.world.now <= self._last_arrival:
            self.snap()
            return
        self._coordinator.requests += 1
        found = self._coordinator.keys.commit(Txn(reads=(self.watch.prefix, *self.watch.also_read)))
        by_key = tuple(sorted(found.entries, key=lambda entry: entry.key))  # as etcd lists them
        self._forward(Changed(self.watch, by_key, found.revision, self.agent.clock()))
        self.world.send(self._follow, attempt, found.revision)

    def _follow(self, attempt, revision):
        if attempt != self._attempt:
            return
        keys = self._keys = self._coordinator.keys
        if self._coordinator.compacting and self.world.rng.random() < 0.5:
            keys.compact()
        if not keys.watch(self.watch.prefix, revision, self._changed):
            self.world.note(self.agent.name, "its watch was compacted", "!")
            self.snap()

    def _changed(self, entries):
        if self._coordinator.reachable_by(self.agent):
            self._forward(Changed(self.watch, tuple(entries)))
        else:
            self.snap()

    def _forward(self, change):
        world = self.world
        self.agent.received_bytes += size_of(change.entries)
        arrival = world.now + world.latency_s * world.rng.random()
        self._last_arrival = max(arrival, self._last_arrival, self.agent.watches_stall_until)
        world.at(self._last_arrival, self.agent.post, change)
