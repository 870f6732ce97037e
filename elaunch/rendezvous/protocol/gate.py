"""A check that a feature may put between a node and a round. The classes here let every node pass.

Like the rest of the protocol, a gate does no I/O. It has keys of its own, and the protocol carries two values for it
without looking inside: `Node.gate_result` goes from a node to the lead, and `Job.bad_nodes` from the lead to all.
"""

import random
from collections.abc import Collection, Sequence

from elaunch.rendezvous.coordinators.contract import Compare
from elaunch.rendezvous.protocol.keys.census import Census
from elaunch.rendezvous.protocol.messages import Changed, Replied, Turn
from elaunch.rendezvous.protocol.records import Job, Node


class GateLead:
    """The lead's part of a gate. Each lead makes a new one, so only what is in the job record outlasts it."""

    @property
    def bad_nodes(self) -> Collection[str]:
        """The ids of the nodes for which no round is stopped. If admitted, they run only when the job needs them."""
        return ()

    def count_unfit(self, census: Census) -> int:
        """Returns how many of the ready nodes may enter no round."""
        return 0

    def follow(self, job: Job, census: Census) -> None:
        """Takes note of the job record, before each decision on it."""

    def record(self, job: Job, decided: Job | None) -> Job | None:
        """Returns the lead's decision with the gate's findings in it. New findings are a decision by themselves."""
        return decided

    def delays_restart(self, judged: Job, census: Census) -> bool:
        """Returns whether the next round must wait for checks, and so cannot be sealed as the last is judged."""
        return False

    def check_before_round(self, turn: Turn, job: Job, census: Census, *, gathered: bool) -> bool:
        """Returns whether the forming round need wait for no check. `gathered` says that its last call is over."""
        return True

    def end_if_hopeless(self, turn: Turn, job: Job, census: Census, last_arrival_at: float) -> Job | None:
        """Returns the job with a verdict, if too few of its nodes have passed and no others are expected."""
        return None

    def check_newcomers(self, turn: Turn, job: Job, census: Census, last_arrival_at: float) -> bool:
        """Returns whether a running round may grow, since each newcomer has passed or is a bad node."""
        return True

    def admit(self, census: Census, ready: Sequence[Node]) -> Sequence[Node]:
        """Returns those of the ready nodes that may enter a round now."""
        return ready

    def write(self, turn: Turn, still_leading: Compare) -> None:
        """Writes the gate's own keys, under that condition."""

    def take(self, reply: Replied) -> None:
        """Takes each reply of the coordinator, whoever asked for it."""


class Gate:
    """One node's part of a gate. It has the node checked with a `RunCheck`, which is answered with `Checked`."""

    flag = ""  # the one that asked for the gate, which every node of a job must be given
    title = ""  # as messages name it

    def take(self, change: Changed, now: float) -> None:
        """Takes the news of each watch, whoever opened it."""

    def advance(self, turn: Turn, record: Node, registered_at: int) -> None:
        """Gives the gate its turn. `registered_at` changes with each registration, and is 0 while there is none."""

    def describe_unfit(self, job: Job) -> str:
        """Returns which of the job's bad nodes may enter no round and why, or nothing if there are none."""
        return ""

    def lead(self, rng: random.Random) -> GateLead:
        return GateLead()
