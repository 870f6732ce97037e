"""Slow jobs name the right rank within a minute, and healthy ones raise no alarm. The slow links need root."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.slow.cases import HEALTHY, SLOW, check_named, run
from tests.support.agents import Lab

AT_ONCE = 9

pytestmark = [pytest.mark.optin, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    """Runs the chosen cases side by side, since they mostly sleep."""
    chosen = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        yield {
            name: pool.submit(run, Lab(tmp_path_factory.mktemp("job")), (SLOW | HEALTHY)[name], name in SLOW)
            for name in chosen
        }
        pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_raises_no_alarm(jobs, name):
    assert jobs[name].result() == []


@pytest.mark.parametrize("name", SLOW)
def test_a_slow_job_names_the_rank(jobs, name):
    check_named(name, SLOW[name], jobs[name].result())
