import pytest

from tests.support.agents import ELAUNCH
from tests.support.main_job import run_main_job


@pytest.mark.slow
def test_two_nodes_on_etcd_resume_ddp_after_a_killed_worker(lab, etcd):
    run_main_job(lab, etcd, ELAUNCH)
