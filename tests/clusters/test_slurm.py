"""On a real Slurm. Run with bin/test-slurm."""

import os
import re
import select
import signal

import pytest

from tests.clusters.slurm import Slurm
from tests.support.agents import ROOT, UNTIL_DONE, etcd_flags
from tests.support.roles import actors, job_file
from tests.support.waiting import wait_until

pytestmark = pytest.mark.optin

SAVES_WHEN_ASKED = """
    from elaunch.worker import should_stop
    step = int(open(f"step{RANK}").read()) if os.path.exists(f"step{RANK}") else 0
    resumed = step > 0
    if sys.argv[1] == "linuxproc":  # the worker gets Slurm's SIGTERM too, as the manual warns
        signal.signal(signal.SIGTERM, lambda *_: None)
    should_stop()
    tell("up", step=step, keyed="ELAUNCH_ROUND_KEY" in os.environ)
    while not resumed and not should_stop():
        step += 1
        time.sleep(0.01)
    with open(f"step{RANK}", "w") as file:
        file.write(str(step + 1))
    tell("saved", step=step + 1)
    """


@pytest.fixture(scope="module", params=["pgid", "linuxproc"])
def slurm(request, tmp_path_factory):
    with Slurm(tmp_path_factory.mktemp("slurm"), request.param) as cluster:
        yield cluster


@pytest.fixture
def lab(lab, slurm):
    lab.env |= slurm.env
    yield lab
    slurm.clear()


def submit(lab, *arguments, options=()):
    """Returns the job's id, and an agent whose output is the job's."""
    output = lab.folder / f"agent{len(lab.agents) + 1}"
    files = [f"--output={output}.out", f"--error={output}.err"]
    hold = lab.spawn(
        "sbatch", "--parsable", "--hold", *files, *options, ROOT / "deploy/train.sbatch", *arguments
    )
    assert hold.wait() == 0, hold
    job_id = hold.stdout.strip()
    watch = f"scontrol release {job_id}; while squeue -h -o %i | grep -qx {job_id}; do sleep 0.2; done"
    return job_id, lab.spawn("sh", "-c", watch)


def test_srun_needs_no_flags_and_a_killed_worker_is_restarted(lab):
    script = lab.script("""
        names = ("SLURM_NODEID", "GROUP_RANK", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID")
        node, group, job, run = (os.environ[name] for name in names)
        tell("up", right=node == group and run == f"slurm-{job}.0")
        wait_for("done")
        """)
    srun = lab.spawn("srun", "-N3", "elaunch", "--nproc-per-node", 2, "--max-restarts", 1, script)
    os.kill(srun.wait_told("up", 6, world=6, right=True)[3]["pid"], signal.SIGKILL)
    srun.wait_told("up", 6, round=1, world=6, right=True)
    lab.touch("done")
    assert srun.wait() == 0


def test_an_elastic_step_goes_on_without_its_first_node(lab):
    srun = lab.spawn(
        "srun",
        "-N3",
        "--kill-on-bad-exit=0",
        "elaunch",
        "--nnodes=1:3",
        lab.script(f"""
        tell("task", task=int(os.environ["SLURM_TASK_PID"]), node=os.environ["SLURM_NODEID"])
        {UNTIL_DONE}
        """),
    )
    round = srun.wait_told("up", 3, world=3)[0]["round"]
    os.kill(srun.told("task", node="0")[0]["task"], signal.SIGKILL)
    srun.wait_told("up", 2, world=2, round=round + 1, restarts=0)
    lab.touch("done")
    assert srun.wait() == 137  # srun gives the highest status of its tasks
    assert srun.stderr.count("the coordinator has moved") == 2


def test_ddp_runs_and_a_failure_is_sruns_status(lab):
    ddp = lab.spawn("srun", "-N2", "elaunch", ROOT / "examples/train_ddp.py", "--steps", 50)
    assert ddp.wait() == 0
    assert "step 50" in ddp.stdout
    failing = lab.spawn("srun", "-N2", "elaunch", lab.script("sys.exit(9) if RANK else time.sleep(100)"))
    assert failing.wait() == 9
    assert "root cause: rank 1" in failing.stderr


def test_etcd_takes_its_job_id_from_slurm(lab, etcd):
    srun = lab.spawn("srun", "-N2", "elaunch", *etcd_flags(etcd)[:2], lab.script("tell('up')"))
    assert srun.wait() == 0
    assert len(srun.told("up", world=2)) == 2


def test_two_steps_that_share_nodes_are_two_jobs(lab):
    step = f"srun --overlap elaunch {lab.script(UNTIL_DONE)}"
    salloc = lab.spawn("salloc", "-N2", "sh", "-c", f"{step} & {step} && wait $!")
    assert [line["rank"] for line in salloc.wait_told("up", 4, world=2)] == [0, 0, 1, 1]
    lab.touch("done")
    assert salloc.wait() == 0


@pytest.mark.parametrize(
    "start",
    [
        ["salloc", "-N2", "sh", "-c"],
        ["sbatch", "-N2", "--wait", "--output=agent0.out", "--open-mode=append", "--quiet", "--wrap"],
    ],
    ids=["salloc", "sbatch"],
)
def test_a_plain_launch_in_an_allocation_stays_on_one_node(lab, start):
    agent = lab.spawn(*start, f"elaunch {lab.script('tell(1)')}")
    assert agent.wait() == 0
    assert [line["world"] for line in agent.told(1)] == [1]


@pytest.mark.parametrize("start", [["salloc", "-N2"], ["srun", "-N2", "--pty", "sh"]], ids=["salloc", "srun"])
def test_a_launch_typed_into_an_interactive_shell_stays_on_one_node(lab, start):
    keyboard, terminal = os.openpty()
    script = lab.script("print(WORLD, 'SLURM_STEP_ID' in os.environ)")
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with open(keyboard, "r+b", buffering=0) as keys:
        shell = lab.spawn(
            "setsid", "--ctty", *start, start_new_session=False, env={"SHELL": "/bin/sh"}, **streams
        )
        os.close(terminal)
        wait_until(lambda: select.select([keys], [], [], 0)[0] and b"#" in keys.read(4096), "a prompt")
        keys.write(f"elaunch {script} >world; exit\n".encode())
        shell.wait()
    assert (lab.folder / "world").read_text() == "1 True\n"


@pytest.mark.parametrize(("options", "cpus"), [([], "2"), (["--cpus-per-task=1"], "1")])
def test_the_example_gives_each_task_its_cpus(lab, options, cpus):
    _, job = submit(lab, lab.script("tell('up', cpus=os.environ['SLURM_CPUS_PER_TASK'])"), options=options)
    assert [worker["cpus"] for worker in job.wait_told("up", 2)] == [cpus, cpus]
    job.wait()


def test_several_tasks_on_a_node_are_refused(lab):
    srun = lab.spawn("srun", "-N1", "-n2", "elaunch", lab.script("pass"))
    assert srun.wait() == 2
    assert "--ntasks-per-node=1" in srun.stderr


def test_usr1_reaches_the_workers_and_the_job_goes_on(lab, slurm):
    script = lab.script(f"signal.signal(signal.SIGUSR1, lambda *_: tell('warned')); {UNTIL_DONE}")
    job_id, job = submit(lab, script)
    job.wait_told("up", 2)
    slurm.run("scancel", "--signal=USR1", job_id)
    for rank in (0, 1):
        job.wait_told("warned", rank=rank)
    lab.touch("done")
    job.wait()
    assert slurm.job(job_id)["JobState"] == "COMPLETED"
    assert len(job.told("up")) == 2


def test_scancel_ends_the_job_for_good(lab, slurm):
    job_id, job = submit(lab, lab.script(UNTIL_DONE))
    job.wait_told("up", 2)
    slurm.run("scancel", job_id)
    job.wait(25)  # sooner than Slurm's KillWait
    assert (slurm.job(job_id)["JobState"], slurm.job(job_id)["Restarts"]) == ("CANCELLED", "0")
    assert "Traceback" not in job.stderr


def test_the_warning_signal_saves_and_requeues(lab, slurm):
    """Slurm looks at time limits every 30 s, and this warning is due from the start."""
    job_id, job = submit(lab, lab.script(SAVES_WHEN_ASKED), slurm.tracking, options=["--time=3"])
    job.wait_told("up", 2, step=0, keyed=True)
    job.wait(150)
    assert (slurm.job(job_id)["JobState"], slurm.job(job_id)["Restarts"]) == ("COMPLETED", "1")
    for rank in (0, 1):
        saved = job.told("saved", rank=rank)[0]["step"]
        assert [line["step"] for line in job.told("up", rank=rank)] == [0, saved]


def test_scontrol_requeue_saves_and_starts_again(lab, slurm):
    job_id, job = submit(lab, lab.script(SAVES_WHEN_ASKED), slurm.tracking)
    job.wait_told("up", 2, step=0)
    slurm.run("scontrol", "requeue", job_id)
    job.wait()
    assert slurm.job(job_id)["JobState"] == "COMPLETED"
    assert [line["step"] > 0 for line in job.told("up")] == [False, True, False, True]
    assert not re.search("restarting|root cause", job.stderr)


def test_roles_find_each_other_and_fail_alone(lab):
    body = """
        from elaunch import rpc
        rpc.init_rpc()
        tell("up", node=os.environ["SLURM_NODEID"])
        wait_for("done" if ROLE == "learner" else "never")
        tell("called", answer=rpc.rpc_sync(rpc.wait_for_worker("actor:2"), os.getpid))
        """
    flag = job_file(lab, body, learner={"nnodes": 2}, actor=actors(nproc_per_node=1))
    srun = lab.spawn("srun", "-N3", "elaunch", flag)
    assert [line["node"] for line in srun.wait_told("up", 2, role="learner", world=2)] == ["0", "1"]
    os.kill(srun.wait_told("up", unit="actor:2", node="2")[0]["pid"], signal.SIGKILL)
    (again,) = srun.wait_told("up", round=1)
    lab.touch("done")
    assert srun.wait() == 0
    assert [line["answer"] for line in srun.told("called")] == [again["pid"]] * 2
