"""Each check must fire when the rule that it guards is broken."""

import inspect
import textwrap

import pytest

from elaunch.agent.preflight.rules.lead import PreflightLead
from elaunch.agent.rules import NodeRules
from elaunch.rendezvous.protocol.joining import run
from elaunch.rendezvous.protocol.keys.registration import Registration
from elaunch.rendezvous.protocol.keys.shared_keys import SharedKeys
from elaunch.rendezvous.protocol.lead import decisions
from elaunch.rendezvous.protocol.lead.election import LeaderElection
from elaunch.rendezvous.protocol.lead.takeover import Takeover
from elaunch.rendezvous.protocol.member.confirmations import Confirmations
from elaunch.rendezvous.protocol.member.suspicions import Suspicions
from elaunch.rendezvous.protocol.participant import Participant
from elaunch.rendezvous.protocol.policy import restarts, sizes
from elaunch.rendezvous.protocol.records import Size
from tests.simulation.checks import Violation
from tests.simulation.scenes import DEEP, next_round, running_job
from tests.simulation.seeds import run_seed

SEEDS = 1500

# The bug: the check that catches it, the function, its right text, and the wrong text.
BUGS = {
    "a round number is used again": (
        "one membership",
        decisions.LeaderDecisions._seal,
        "for node in nodes)) + 1",
        "for node in nodes), 0)",
    ),
    "a round may be too small": ("dense ranks", Size.fit, "size >= self.min_nodes", "size >= 1"),
    "a list of sizes is taken for a range": ("dense ranks", Size.fit, "if self.allowed:", "if False:"),
    "a refused size costs a restart": ("right size", sizes.refuse_size, "if not failure or", "if True or"),
    "a failure at a size that worked is free": (
        "right size",
        sizes.refuse_size,
        "or nodes in known or _has_worked(job, reports)",
        "",
    ),
    "the restart file is overlooked": (
        "resumes",
        decisions.LeaderDecisions._seal,
        "node.sees_restart_file for",
        "False for",
    ),
    "a node that failed preflight is sealed": (
        "tested first",
        PreflightLead.admit,
        "not findings.is_broken(node.id)",
        "True",
    ),
    "every node takes rank 0": (
        "dense ranks",
        Participant._follow,
        "StartRound(job, placement,",
        "StartRound(job, type(placement)(placement.member, 0, 0, 0, 1, ()),",
    ),
    "a node's writes are unconditional": (
        "no stale write",
        Registration._write,
        '[Compare(self.key, "modified_at", self.modified)]',
        "[]",
    ),
    "shared writes are unconditional": (
        "no stale write",
        SharedKeys._write,
        "(unchanged, registered, *compares)",
        "()",
    ),
    "a round is judged before all have stopped": (
        "one round a node",
        decisions.LeaderDecisions._decide,
        "if census.unsettled:",
        "if not census.settled:",
    ),
    "a failure costs two restarts": (
        "charged once",
        restarts._charge,
        "ledger.restarts + 1",
        "ledger.restarts + 2",
    ),
    "a failure costs nothing": ("charged once", restarts._round_end, "charged=True", "charged=False"),
    "a lost peer is charged to its followers": (
        "charged once",
        restarts._round_end,
        "if lost:",
        "if False:",
    ),
    "one node's success is the job's": (
        "one verdict",
        decisions.LeaderDecisions._decide,
        "len(census.succeeded) == job.node_count",
        "census.succeeded",
    ),
    "an exit on request counts as success": (
        "one verdict",
        NodeRules._sweep,
        "Sweep(self._outcome,",
        'Sweep("succeeded" if self._outcome == "stopped" else self._outcome,',
    ),
    "the stop call has already begun": (
        "one stop call",
        decisions._guide_polite_stop,
        "max(counts) + 1",
        "max(counts)",
    ),
    "the workers of a frozen agent outlive its lease": (
        "one round at a time",
        NodeRules.advance,
        "KillWorkersAt(deadline)",
        "KillWorkersAt(math.inf)",
    ),
    "spares take over at once": (
        "one round at a time",
        Takeover.wait,
        "if self.all_gone or",
        "if True or",
    ),
    "a promise is not kept": ("no needless restart", Confirmations.promise, "now + self._promise_s", "now"),
    "a suspect gets no time to object": ("no needless restart", Suspicions._accuse, "+ OBJECTION_S", ""),
    "a round is sealed before its pages are stored": (
        "one membership",
        SharedKeys.finish_job_write,
        "if draft.puts:",
        "if False:",
    ),
    "a coordinator's copy is believed": (
        "no needless restart",
        run._is_behind,
        "(from_a_copy or",
        "(False or",
    ),
    "a lost lead is never replaced": (
        "converges",
        LeaderElection._claim_delay_s,
        "rank * _CLAIM_STAGGER_S",
        "math.inf",
    ),
    "a node waits for its sweep for ever": (
        "no endless wait",
        NodeRules._time_sweep,
        "self._sweep_clock.tick()",
        "pass",
    ),
    "a write never counts as stored": (
        "no spin",
        Registration._written,
        "self._changes_sent, None",
        "-1, None",
    ),
}


def plant(monkeypatch, function, right, wrong):
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1, f"{function.__qualname__} no longer has {right!r}"
    scope = {}
    exec(source.replace(right, wrong), function.__globals__, scope)
    planted = scope[function.__name__]
    monkeypatch.setattr(function, "__code__", getattr(planted, "fget", planted).__code__)


def cut_a_branch_off():
    """A leaf and its parent lose the coordinator just as the round ends. The seeds rarely hit upon it."""
    world, *agents = running_job(1, 15, **DEEP)
    agents[6].cut_from_coordinator(30)
    agents[14].cut_from_coordinator(30)
    agents[1].signal()
    next_round(world)


def test_the_overlap_check_catches_a_relay_that_answers_only_for_itself(monkeypatch):
    cut_a_branch_off()
    plant(monkeypatch, Confirmations._answer, "*(side.promised_until for side in sides)", "")
    with pytest.raises(Violation, match="one round at a time"):
        cut_a_branch_off()


@pytest.mark.parametrize("bug", BUGS)
def test_a_check_catches(bug, monkeypatch):
    check, *edit = BUGS[bug]
    plant(monkeypatch, *edit)
    fired = set()
    for seed in range(SEEDS):
        try:
            run_seed(seed)
        except Violation as violation:
            if violation.check == check:
                return
            fired.add(violation.check)
    pytest.fail(f"{check!r} never fired, only {fired}")
