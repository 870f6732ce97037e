"""The seeds hold every promise, and each promise's check fires when its rule is broken."""

import pytest

from elaunch.agent.checkpoints.rules.leaving import Leaving
from elaunch.agent.checkpoints.rules.persistence import Persister
from elaunch.agent.checkpoints.rules.replication import Replicator
from elaunch.agent.checkpoints.rules.rescue import Rescue
from elaunch.agent.checkpoints.rules.selection import Selection
from elaunch.agent.checkpoints.rules.verification import Verification
from elaunch.checkpoint.records import WritingRun
from elaunch.checkpoint.rules import catalog
from elaunch.checkpoint.rules.folder import FolderRules
from tests.simulation.checkpoints.promises import (
    DEADLINES,
    DELETES,
    FINITE,
    LOADABLE,
    NOT_OLDER,
    ROLLBACK,
    STORED_AT_EXIT,
)
from tests.simulation.checkpoints.seeds import Storm, run_seed
from tests.simulation.test_planted_bugs import plant
from tests.simulation.violation import Violation

pytestmark = pytest.mark.filterwarnings(
    "ignore:coroutine .* was never awaited"
)  # a node may die at any moment

SEEDS = 500

# The bug: the promise that it breaks, the function, its right text, and the wrong text.
BUGS = {
    "what cannot be read is taken for damaged": (
        NOT_OLDER,
        Verification._verify_stored,
        "isinstance(reply, Damaged)",
        "isinstance(reply, CheckpointError)",
    ),
    "a save is safe before it is copied": (
        LOADABLE,
        Replicator._take,
        "reply.copied and not reply.spilled",
        "True",
    ),
    "a failed last write is not reported": (
        STORED_AT_EXIT,
        Leaving._store_last,
        "return self._describe(error, rescue)",
        'return ""',
    ),
    "the only copy is not rescued": (STORED_AT_EXIT, Rescue.write, "if not held or", "if True or"),
    "a linked step is pruned": (DELETES, catalog.written_here, " and not step.linked", ""),
    "a copied step is pruned": (DELETES, catalog.written_here, "each.run in listing.claims", "True"),
    "room is made without a look at what stays": (
        DELETES,
        FolderRules.make_room,
        "await self._is_good(last_good)",
        "True",
    ),
    "a failed write is not tried again": (
        DEADLINES,
        Persister.run,
        "self._tasks.now + next(pauses) if",
        "math.inf if",
    ),
    "NaN is loaded after a failure": (FINITE, Selection._goes_on_with, "return False", "return True"),
    "NaN pushes out the last finite step": (
        FINITE,
        FolderRules.prune,
        "*kept_finite, *catalog.retained(run, listing, self.damaged)",
        "",
    ),
    "a rollback resumes what it passed over": (
        ROLLBACK,
        WritingRun.passes_over,
        "self.branch is not None",
        "False",
    ),
    "the last write is tried for ever": (DEADLINES, Leaving._store_last, "+ WRITE_PATIENCE_S", "+ 1e9"),
}


class FullAndDamaged(Storm):
    """Storage is short of room, and its newest checkpoint is damaged. The seeds rarely bring both together."""

    def _strike(self):
        self.storage.capacity = self.storage.used()
        self._damage_stored()
        self._lasts(3)


@pytest.mark.slow("100")
@pytest.mark.parametrize("first", [0, 100])
def test_every_promise_holds(first):
    outcomes = set()
    for seed in range(first, first + 100):
        try:
            outcomes |= run_seed(seed).promises.outcomes
        except Exception as error:
            error.add_note(f"replay it with: bin/simulate --checkpoints --seed {seed}")
            raise
    assert outcomes == {
        "started",
        "resumed",
        "pruned",
        "stored",
        "unstored",
        "rescued",
        "went back",
        "rolled back",
    }


RARE = {
    "a copy arrives while the round chooses": 42695,
    "two steps are damaged while they load": 62424,
    "a stop cuts short a save that took another's buffer": 35209,
    "a dead run's claim is read wrongly": 50919,
    "a node leaves before its first save": 54408,
    "the nodes that took a hand-over have left": 79891,
    "they leave while storage hangs": 88803,
    "the node that took a hand-over loses power": 99389,
}


@pytest.mark.parametrize("case", RARE)
def test_the_promises_hold_when(case):
    assert run_seed(RARE[case]).promises.outcomes


def test_a_seed_replays_exactly():
    for seed in range(5):
        first, second = [], []
        run_seed(seed, first)
        run_seed(seed, second)
        assert first == second


@pytest.mark.parametrize("bug", BUGS)
def test_a_promise_catches(bug, monkeypatch):
    promise, *edit = BUGS[bug]
    plant(monkeypatch, *edit)
    fired = set()
    for seed in range(SEEDS):
        try:
            run_seed(seed, kind=FullAndDamaged if "room" in bug else Storm)
        except Violation as violation:
            if violation.check == promise:
                return
            fired.add(violation.check)
    pytest.fail(f"{promise!r} never fired, only {fired}")
