import pytest
from click.testing import CliRunner

from tests.simulation.__main__ import main
from tests.simulation.seeds import run_seed

BATCH = 100


@pytest.mark.slow("400", "500", "600", "700")
@pytest.mark.parametrize("first", range(0, 800, BATCH))
def test_every_check_holds(first):
    for seed in range(first, first + BATCH):
        try:
            run_seed(seed)
        except Exception as error:
            error.add_note(f"replay it with: bin/simulate --seed {seed}")
            raise


@pytest.mark.parametrize("seed", [4149, 35181, 51809, 53720, 72305, 82614])
def test_a_node_that_wakes_after_the_verdict_has_expired_does_not_bring_the_run_back(seed):
    assert run_seed(seed).checks.history


def test_a_seed_replays_exactly():
    for seed in range(20):
        first, second = [], []
        watched = run_seed(seed, first)
        run_seed(seed, second)
        assert first == second
        assert run_seed(seed).checks.history == watched.checks.history


@pytest.mark.slow
def test_the_seeds_reach_every_fault_and_every_ending():
    transcript = []
    for seed in range(200):
        run_seed(seed, transcript)
    text = "\n".join(transcript)
    expected = [
        *(
            "is killed",
            "loses power",
            "freezes",
            "is cut off from the coordinator",
            "is cut off from its peers",
        ),
        *(
            "peers' firewall",
            "state=upheld",
            "state=refuted",
            "starts from a copy",
            "over its quota",
            "in pages",
        ),
        *("watches stall", "watch was compacted", "a Commit loses its reply", "a Commit lands late"),
        *("is down", "is gone with its host", "killing the workers", "workers keep running", "taking over"),
        *(f"last: {reason}" for reason in ("failure", "lost", "leave", "grow", "restart", "stop")),
        *(f"Verdict(outcome='{outcome}'" for outcome in ("succeeded", "failed", "stopped")),
    ]
    assert [phrase for phrase in expected if phrase not in text] == []


def test_the_command_prints_a_transcript():
    result = CliRunner().invoke(main, ["--seed", "1"])
    assert result.exit_code == 0
    assert "StartRound 0 as rank 0" in result.output
    assert result.output.endswith("seed 1 passed every check\n")


@pytest.mark.parametrize("seed", [141973, 174675])  # in the second, the copy still has the node's key
def test_a_node_that_is_finishing_registers_only_once_with_a_restored_coordinator(seed):
    assert run_seed(seed).checks.history
