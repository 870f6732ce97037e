"""The rules of roles pass the seeds, and each check fires when the rule that it guards is broken."""

import pytest

from elaunch.agent.job_store.replication import Replica, Sequencer
from elaunch.launcher.roles.rules import decisions, placement
from elaunch.launcher.roles.rules.seats import NodeSeats
from tests.simulation.roles.seeds import run_seed
from tests.simulation.test_planted_bugs import plant
from tests.simulation.violation import Violation

Decision = decisions._Decision

# The bug: the check that catches it, the function, its right text, and the wrong text.
BUGS = {
    "a silent node's seats are given away at once": (
        "one copy",
        decisions._gone_at_s,
        "board.spec.linger_s",
        "0",
    ),
    "a node that is cut off keeps its units": ("one copy", NodeSeats.stay, "self._linger_s", "1000"),
    "one role's wish to share is enough": ("own GPUs", placement._free_gpus, " and holder.shares_gpus", ""),
    "a failure restarts every role": ("fails alone", Decision._charge, 'spec.restart != "job"', "False"),
    "any lost node restarts a unit": (
        "fails alone",
        Decision._drop_node,
        "del board.nodes[id]",
        "del board.nodes[id]; [self._reset(u) for u in board.units()]",
    ),
    "each node's report is charged": (
        "charged once",
        Decision._take_round,
        " or over.round <= unit.charged_round",
        "",
    ),
    "each worker has a budget of its own": (
        "one budget",
        Decision._take_round,
        "role.spec.has_many_units",
        "False",
    ),
    "a restart of every role waits for none": ("all anew", Decision.settle, "and all(map", "and any(map"),
    "a verdict proves that the checkpoint is stored": (
        "stored",
        Decision._check_last_save,
        "not unit.saves",
        "True",
    ),
    "one unit's success is the job's": ("one verdict", Decision._judge, "if all(", "if any("),
    "a batch is applied again": ("no lost write", Replica._apply, "not batch.node or", "True or"),
    "a round begins from any copy": ("no lost write", Sequencer.take, "max(acks, key", "min(acks, key"),
    "an entry needs one answer": (
        "no lost write",
        Sequencer.take,
        "< self._size",
        "< (1 if isinstance(self._order, Push) else self._size)",
    ),
    "services are awaited": ("converges", Decision._judge, "if not role.spec.service", ""),
}


def test_seeds_pass():
    verdicts = {run_seed(seed).checks.outcome.verdict.outcome for seed in range(60)}
    assert verdicts == {"succeeded", "failed"}


@pytest.mark.parametrize("bug", BUGS)
def test_a_check_catches(bug, monkeypatch):
    check, *edit = BUGS[bug]
    plant(monkeypatch, *edit)
    fired = set()
    for seed in range(1000):
        try:
            run_seed(seed)
        except Violation as violation:
            if violation.check == check:
                return
            fired.add(violation.check)
        except (KeyError, ValueError) as error:  # A bug may also trip the model.
            fired.add(repr(error))
    pytest.fail(f"{check!r} never fired, only {fired}")
