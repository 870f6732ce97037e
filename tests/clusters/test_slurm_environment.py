import os

import pytest

from elaunch.errors import ConfigError
from elaunch.launcher.cli import command
from elaunch.launcher.slurm import PORTS, step_flags
from elaunch.launcher.translate import rendezvous_of
from tests.support.waiting import free_port


def task(number=1, tasks=2, **changes):
    return {
        "SLURM_JOB_ID": "41",
        "SLURM_STEP_ID": "0",
        "SLURM_PROCID": str(number),
        "SLURM_LOCALID": "0",
        "SLURM_STEP_NUM_TASKS": str(tasks),
        "SLURM_STEP_NUM_NODES": str(tasks),
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "SLURMD_NODENAME": f"127.0.0.{number + 1}",
    } | {f"SLURM_{name}": value for name, value in changes.items()}


def resolved(env, **given):
    flags = command.make_context("elaunch", ["train.py"]).params | given
    flags |= step_flags(flags, given, env)
    return (flags["nnodes"], *rendezvous_of(flags))


PLAIN = ("1", "static", "127.0.0.1:29500", "", {})


def test_every_task_of_a_step_finds_the_same_job():
    first, second = resolved(task(0)), resolved(task(1))
    assert first[:4] == second[:4] == ("2", "static", f"127.0.0.1:{PORTS[41 * 101]}", "slurm-41.0")
    assert (first[4], second[4]) == ({"is_host": "True", "rank": 0}, {"is_host": "False", "rank": 1})


def test_neighbouring_jobs_and_steps_get_other_ports():
    steps = [task(JOB_ID=str(job), STEP_ID=str(step)) for job in range(10**7, 10**7 + 8) for step in range(8)]
    assert len({resolved(env)[2] for env in steps}) == len(steps)


def test_explicit_flags_win():
    given = {"nnodes": "2:4", "rdzv_id": "mine", "node_rank": 0, "master_addr": "head", "master_port": 7}
    assert resolved(task(), **given) == ("2:4", "static", "head:7", "mine", {"rank": 0})
    on_etcd = resolved(task(), rdzv_backend="etcd", rdzv_endpoint="db")
    assert on_etcd == ("2", "etcd", "db", "slurm-41.0", {"rank": 1})
    assert resolved(task(), rdzv_conf="is_host=1,lease_ttl=9")[4] == {
        "is_host": "1",
        "lease_ttl": "9",
        "rank": 1,
    }


def test_spare_tasks_claim_no_rank():
    assert "rank" not in resolved(task(2, tasks=3), nnodes="2")[4]


@pytest.mark.parametrize(
    ("env", "given"),
    [
        (task(STEP_ID="4294967290"), {}),  # salloc's shell
        (task(PTY_PORT="1", TASK_PID="1"), {}),  # the shell of srun --pty
        (task() | {"ELAUNCH_ROUND": "0"}, {}),  # a worker
        (task(STEP_NUM_NODES="1"), {"nnodes": "1"}),
        (task(STEP_NUM_NODES="1"), {"standalone": True}),
    ],
)
def test_a_launch_that_srun_did_not_spread_stays_on_one_node(env, given):
    assert resolved(env, **given) == PLAIN


def test_a_task_with_a_terminal_is_still_a_task():
    assert resolved(task(PTY_PORT="1", TASK_PID=str(os.getpid())))[0] == "2"


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (task(STEP_NUM_NODES="1"), "--ntasks-per-node=1"),
        (task(PROCID=""), "SLURM_PROCID is ''"),
        (task(STEP_NODELIST=""), "SLURM_STEP_NODELIST"),
    ],
)
def test_a_step_that_cannot_work_is_refused(env, words):
    with pytest.raises(ConfigError, match=words):
        resolved(env)


def test_agents_form_a_job_from_the_variables_alone(lab):
    script = lab.script("tell('up', job=os.environ['TORCHELASTIC_RUN_ID'])")
    agents = [lab.start("--master-port", free_port(), script, env=task(0))]
    agents.append(lab.spawn(*agents[0].process.args, env=task(1)))
    for rank, agent in enumerate(agents):
        assert agent.wait() == 0
        assert agent.told("up", rank=rank, world=2, job="slurm-41.0")
