from pathlib import Path

import pytest

from tests.slow.cases import Case, check_named, run

pytestmark = [pytest.mark.optin, pytest.mark.timeout(400)]

SCRIPT = Path(__file__).with_name("scripts") / "slow_loader.py"


@pytest.mark.parametrize(("framework", "rank"), [("transformers", 1), ("lightning", 0)])
def test_a_slow_loader_is_named_under_the_callback(lab, framework, rank):
    case = Case(framework, (rank,), nodes=(2,), line="the loader", script=SCRIPT)
    check_named(framework, case, run(lab, case, is_slow=True))
