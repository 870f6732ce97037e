"""A seeded model of reference counting, on a network that reorders, repeats and drops, and workers that die."""

import random

import pytest

from elaunch.rpc import ledger
from elaunch.rpc.courier import Courier
from elaunch.rpc.ledger import Ledger

WORLD = 4


class Model:
    """Handles are (owner, rref, fork, slot). The program's letters arrive at most once, in any order."""

    def __init__(self, seed, deaths):
        self.draw = random.Random(seed)
        self.deaths = deaths
        self.alive = set(range(WORLD))
        self.ledgers = [Ledger(rank, WORLD, object) for rank in range(WORLD)]
        self.couriers = [Courier() for _ in range(WORLD)]
        self.handles = [[] for _ in range(WORLD)]
        self.letters, self.notes = [], []  # (sender, receiver, ...)
        self.unnoticed = []  # (observer, dead)
        self.slots = {}  # by RRef: the one slot that it may ever have

    def run(self, steps=250):
        actions = [self.create, self.share, self.share, self.share, self.drop, self.drop, self.timers]
        actions += [self.deliver_letter] * 3 + [self.disturb_note] * 8 + [self.notice_death, self.die]
        for _ in range(steps):
            self.step(self.draw.choice(actions))
        self.settle()
        self.check_held_values_are_registered()
        while any(self.handles[rank] for rank in self.alive):
            self.step(self.drop)
        self.settle()
        for rank in self.alive:
            book = self.ledgers[rank]
            assert not (book.owned or book.holds or book.loans or book.unconfirmed), f"rank {rank} leaks"

    def settle(self):
        for _ in range(10_000):
            if self.letters or self.notes or self.unnoticed:
                self.step(self.draw.choice([self.deliver_letter, self.deliver_note, self.notice_death]))
            elif any(self.couriers[rank].awaited for rank in self.alive):
                self.step(self.timers)
            else:
                return
        raise AssertionError("the messages never end")

    def step(self, action):
        action(self.draw.choice(sorted(self.alive)))
        for rank in sorted(self.alive):
            if effects := self.ledgers[rank].take_effects():
                for peer, note in effects.notes:
                    self.notes.append((rank, peer, self.couriers[rank].send(peer, note), note))
                self.check_not_held(rank, effects.freed)
            for rref, entry in self.ledgers[rank].owned.items():
                assert self.slots.setdefault(rref, entry.slot) is entry.slot, f"{rref} was freed too early"

    def check_not_held(self, owner, freed):
        for rank in self.alive - {owner}:
            for handle_owner, rref, _, _ in self.handles[rank]:
                gone = handle_owner == owner and rref not in self.ledgers[owner].owned
                assert not (gone and self.slots.get(rref) in freed), (
                    f"{rref} was freed while rank {rank} holds it"
                )

    def check_held_values_are_registered(self):
        for rank in self.alive:
            for owner, rref, fork, _ in self.handles[rank]:
                if owner != rank and owner in self.alive:
                    assert self.ledgers[owner].owned[rref].holders[fork] == rank

    def take(self, items):
        return items.pop(self.draw.randrange(len(items)))

    def create(self, rank):
        book, owner = self.ledgers[rank], self.draw.randrange(WORLD)
        if self.draw.random() < 0.25:
            self.handles[rank].append((rank, book.new_id(), None, object()))
            return
        rref, fork = book.create(owner)
        self.handles[rank].append((owner, rref, fork, book.owned[rref].slot if owner == rank else None))
        if self.draw.random() < 0.1:
            book.abandon(owner, rref)
        else:
            self.letters.append((rank, owner, owner, rref, None))

    def share(self, rank):
        if not self.handles[rank]:
            return
        book, to = self.ledgers[rank], self.draw.randrange(WORLD)
        owner, rref, fork, slot = self.draw.choice(self.handles[rank][-2:])  # the newest are the least safe
        sent = book.lend_owned(rref, slot, to) if owner == rank else book.lend_held(fork, to)
        if self.draw.random() < 0.1:
            book.recall(rref, sent)
        else:
            self.letters.append((rank, to, owner, rref, sent))

    def drop(self, rank):
        if self.handles[rank]:
            owner, _, fork, _ = self.take(self.handles[rank])
            if owner != rank:
                self.ledgers[rank].unpin(fork)

    def hears(self, receiver, sender):
        return receiver in self.alive and (sender in self.alive or (receiver, sender) in self.unnoticed)

    def deliver_letter(self, _):
        if self.letters:
            sender, receiver, owner, rref, fork = self.take(self.letters)
            if not self.hears(receiver, sender):
                return
            book = self.ledgers[receiver]
            slot = book.take_call(rref) if fork is None else book.borrow(owner, rref, fork)
            assert slot is None or self.slots.setdefault(rref, slot) is slot, f"{rref} was freed too early"
            if fork is not None:
                self.handles[receiver].append((owner, rref, fork, slot))

    def deliver_note(self, _):
        if self.notes:
            sender, receiver, sequence, note = self.take(self.notes)
            if not self.hears(receiver, sender):
                return
            if note is None:
                self.couriers[receiver].acknowledged(sender, sequence)
            else:
                for due in self.couriers[receiver].receive(sender, sequence, note):
                    self.ledgers[receiver].receive(sender, due)

    def disturb_note(self, rank):
        luck = self.draw.random()
        if self.notes and luck < 0.15:
            self.take(self.notes)
        elif self.notes and luck < 0.3:
            self.notes.append(self.draw.choice(self.notes))
        else:
            self.deliver_note(rank)

    def timers(self, rank):
        courier = self.couriers[rank]
        self.notes += [(rank, peer, sequence, None) for peer, sequence in courier.take_acknowledgements()]
        self.notes += [(rank, *retry) for retry in courier.retries()]

    def die(self, rank):
        if len(self.alive) > WORLD - self.deaths and self.draw.random() < 0.15:
            self.alive.remove(rank)
            self.unnoticed += [(observer, rank) for observer in sorted(self.alive)]

    def notice_death(self, _):
        if self.unnoticed:
            observer, dead = self.take(self.unnoticed)
            self.ledgers[observer].lose(dead)
            self.couriers[observer].forget(dead)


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
    monkeypatch.setattr(Ledger, "lend_held", lambda book, held, receiver: book.new_id())
    with pytest.raises(AssertionError, match="freed"):
        run_seeds(range(100), deaths=0)


def test_the_model_catches_an_owner_that_forgets_the_dead_early(monkeypatch):
    lose = Ledger.lose

    def lose_and_clear(book, peer):
        lose(book, peer)
        for rank in range(WORLD):
            book.receive(rank, ledger.Note(ledger.CLEAR, fork=(peer, 0)))

    monkeypatch.setattr(Ledger, "lose", lose_and_clear)
    with pytest.raises(AssertionError, match="freed"):
        run_seeds(range(100), deaths=1)
