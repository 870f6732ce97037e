"""A seeded model of reference counting, on a network that reorders, repeats and drops, and workers that die."""

import random

import pytest

from elaunch.rpc.rrefs import refcounts
from elaunch.rpc.rrefs.ordered_delivery import OrderedDelivery
from elaunch.rpc.rrefs.refcounts import RefCounts

WORLD = 4


class Model:
    """Handles are (owner, rref, fork, slot). The program's packets arrive at most once, in any order."""

    def __init__(self, seed, deaths):
        self.draw = random.Random(seed)
        self.deaths = deaths
        self.alive = set(range(WORLD))
        self.counts = [RefCounts(rank, object) for rank in range(WORLD)]
        for counts in self.counts:
            for peer in range(WORLD):
                counts.join(peer)
        self.deliveries = [OrderedDelivery() for _ in range(WORLD)]
        self.handles = [[] for _ in range(WORLD)]
        self.packets, self.notes = [], []  # (sender, receiver, ...)
        self.unnoticed = []  # (observer, dead)
        self.slots = {}  # by RRef: the one slot that it may ever have

    def run(self, steps=250):
        actions = [self.create, self.share, self.share, self.share, self.drop, self.drop, self.timers]
        actions += [self.deliver_packet] * 3 + [self.disturb_note] * 8 + [self.notice_death, self.die]
        for _ in range(steps):
            self.step(self.draw.choice(actions))
        self.settle()
        self.check_held_values_are_registered()
        while any(self.handles[rank] for rank in self.alive):
            self.step(self.drop)
        self.settle()
        for rank in self.alive:
            counts = self.counts[rank]
            assert not (counts.owned or counts.holds or counts.loans or counts.unconfirmed), (
                f"rank {rank} leaks"
            )

    def settle(self):
        for _ in range(10_000):
            if self.packets or self.notes or self.unnoticed:
                self.step(self.draw.choice([self.deliver_packet, self.deliver_note, self.notice_death]))
            elif any(self.deliveries[rank].awaited for rank in self.alive):
                self.step(self.timers)
            else:
                return
        raise AssertionError("the messages never end")

    def step(self, action):
        action(self.draw.choice(sorted(self.alive)))
        for rank in sorted(self.alive):
            if effects := self.counts[rank].take_effects():
                for peer, note in effects.notes:
                    self.notes.append((rank, peer, self.deliveries[rank].send(peer, note), note))
                self.check_not_held(rank, effects.freed)
            for rref, entry in self.counts[rank].owned.items():
                assert self.slots.setdefault(rref, entry.slot) is entry.slot, f"{rref} was freed too early"

    def check_not_held(self, owner, freed):
        for rank in self.alive - {owner}:
            for handle_owner, rref, _, _ in self.handles[rank]:
                gone = handle_owner == owner and rref not in self.counts[owner].owned
                assert not (gone and self.slots.get(rref) in freed), (
                    f"{rref} was freed while rank {rank} holds it"
                )

    def check_held_values_are_registered(self):
        for rank in self.alive:
            for owner, rref, fork, _ in self.handles[rank]:
                if owner != rank and owner in self.alive:
                    assert self.counts[owner].owned[rref].holders[fork] == rank

    def take(self, items):
        return items.pop(self.draw.randrange(len(items)))

    def create(self, rank):
        counts, owner = self.counts[rank], self.draw.randrange(WORLD)
        if self.draw.random() < 0.25:
            self.handles[rank].append((rank, counts.new_id(), None, object()))
            return
        rref, fork = counts.create(owner)
        self.handles[rank].append((owner, rref, fork, counts.owned[rref].slot if owner == rank else None))
        if self.draw.random() < 0.1:
            counts.abandon(owner, rref)
        else:
            self.packets.append((rank, owner, owner, rref, None))

    def share(self, rank):
        if not self.handles[rank]:
            return
        counts, to = self.counts[rank], self.draw.randrange(WORLD)
        owner, rref, fork, slot = self.draw.choice(self.handles[rank][-2:])  # the newest are the least safe
        sent = counts.lend_owned(rref, slot, to) if owner == rank else counts.lend_held(fork, to)
        if self.draw.random() < 0.1:
            counts.recall(rref, sent)
        else:
            self.packets.append((rank, to, owner, rref, sent))

    def drop(self, rank):
        if self.handles[rank]:
            owner, _, fork, _ = self.take(self.handles[rank])
            if owner != rank:
                self.counts[rank].unpin(fork)

    def hears(self, receiver, sender):
        return receiver in self.alive and (sender in self.alive or (receiver, sender) in self.unnoticed)

    def deliver_packet(self, _):
        if self.packets:
            sender, receiver, owner, rref, fork = self.take(self.packets)
            if not self.hears(receiver, sender):
                return
            counts = self.counts[receiver]
            slot = counts.take_call(rref) if fork is None else counts.borrow(owner, rref, fork)
            assert slot is None or self.slots.setdefault(rref, slot) is slot, f"{rref} was freed too early"
            if fork is not None:
                self.handles[receiver].append((owner, rref, fork, slot))

    def deliver_note(self, _):
        if self.notes:
            sender, receiver, sequence, note = self.take(self.notes)
            if not self.hears(receiver, sender):
                return
            if note is None:
                self.deliveries[receiver].acknowledged(sender, sequence)
            else:
                for due in self.deliveries[receiver].receive(sender, sequence, note):
                    self.counts[receiver].receive(sender, due)

    def disturb_note(self, rank):
        luck = self.draw.random()
        if self.notes and luck < 0.15:
            self.take(self.notes)
        elif self.notes and luck < 0.3:
            self.notes.append(self.draw.choice(self.notes))
        else:
            self.deliver_note(rank)

    def timers(self, rank):
        delivery = self.deliveries[rank]
        self.notes += [(rank, peer, sequence, None) for peer, sequence in delivery.take_acknowledgements()]
        self.notes += [(rank, *retry) for retry in delivery.retries()]

    def die(self, rank):
        if len(self.alive) > WORLD - self.deaths and self.draw.random() < 0.15:
            self.alive.remove(rank)
            self.unnoticed += [(observer, rank) for observer in sorted(self.alive)]

    def notice_death(self, _):
        if self.unnoticed:
            observer, dead = self.take(self.unnoticed)
            self.counts[observer].lose(dead)
            self.deliveries[observer].forget(dead)


def run_seeds(seeds, deaths):
    for seed in seeds:
        try:
            Model(seed, deaths).run()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error!r}") from error


@pytest.mark.parametrize("deaths", [0, 1, 2])
def test_no_value_is_freed_while_held_and_none_is_left(deaths):
    run_seeds(range(100), deaths)


def test_the_model_catches_a_sender_that_lets_go_early(monkeypatch):
    monkeypatch.setattr(RefCounts, "lend_held", lambda counts, held, receiver: counts.new_id())
    with pytest.raises(AssertionError, match="freed"):
        run_seeds(range(100), deaths=0)


def test_the_model_catches_an_owner_that_forgets_the_dead_early(monkeypatch):
    lose = RefCounts.lose

    def lose_and_clear(counts, peer):
        lose(counts, peer)
        for rank in range(WORLD):
            counts.receive(rank, refcounts.Note(refcounts.CLEAR, fork=(peer, 0)))

    monkeypatch.setattr(RefCounts, "lose", lose_and_clear)
    with pytest.raises(AssertionError, match="freed"):
        run_seeds(range(100), deaths=1)
