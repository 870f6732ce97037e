"""What scripts commonly do in their hooks does not make a resume differ."""

import pytest

from tests.frameworks.rounds import Training, assert_same

pytestmark = [pytest.mark.optin, pytest.mark.timeout(600)]

RANKS = {
    "a shared generator": 1,
    "drawn data": 1,
    "reloaded data": 1,
    "hooks that change weights": 1,
    "unfreezing": 1,
    "SWA": 1,
    "a finder": 1,
    "a tuner": 1,
    "a callback with a state for each rank": 2,
}


@pytest.mark.parametrize("habit", RANKS)
def test_kills_within_and_between_epochs_change_nothing(tmp_path, habit):
    ranks = RANKS[habit]
    undisturbed = Training(tmp_path / "undisturbed", "demo", habit=habit).run(ranks)
    killed = Training(tmp_path / "killed", "demo", habit=habit)
    for steps in (3, 4, 1) if ranks == 1 else (3,):
        assert not killed.round(ranks, steps=steps)
    assert_same(killed.run(ranks).folder, undisturbed.folder)
    assert not any(killed.said)
