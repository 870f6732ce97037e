"""Each unit's checkpoints keep the promises of an ordinary job's."""

import json
import re
import signal

import pytest

from tests.support.agents import embedded_flags
from tests.support.roles import actors, job_file
from tests.support.s3 import S3Server

pytestmark = pytest.mark.slow

# Each worker adds up its steps. The learner may end at step 3, and the others go on until they are stopped.
SUM = """
    from elaunch.training import steps
    ends = ROLE == "learner" and os.environ["END"] == "success"
    state = {"who": None, "steps": []}
    loop = steps(3 if ends else 10**6, state=state)
    tell("loaded", **state)
    if state["who"]:
        wait_for("never")
    for step in loop:
        state["who"] = f"{ROLE}{RANK}"
        state["steps"].append(step)
        tell("step", step=step)
        wait_for("done") if ends else time.sleep(0.05)
    """
# It saves step 1, and then each step whose file appears. The role that the variable names ends at "done".
SAVE = """
    from elaunch import checkpoint
    saved = checkpoint.latest()
    tell("up", step=saved and saved.step, args=sys.argv[1:])
    step = saved.step if saved else 0
    while not (ROLE == "learner" and os.path.exists("done")):
        if not step or os.path.exists(f"save{step + 1}"):
            checkpoint.save(step := step + 1, UNIT)
            tell("saved", step=step)
        time.sleep(0.01)
    """


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


def agent_of(job, unit):
    return next(process for process in job.tree() if unit in process.cmdline())


@pytest.mark.parametrize(
    ("place", "end"), [("folder", "success"), ("folder", "SIGTERM"), ("bucket", "success")]
)
def test_every_unit_resumes_where_it_was_stopped(lab, request, place, end):
    folder, lab.env["END"] = "saved", end
    if place == "bucket":
        lab.env |= (s3 := request.getfixturevalue("s3")).variables()
        folder = f"s3://{s3.new_bucket()}/run"
    roles = {"learner": {"nproc_per_node": 2}, "actor": actors(), "critic": {"service": True, "replicas": 1}}
    flags = [job_file(lab, SUM, **roles), f"--checkpoint-dir={folder}"]
    job = lab.start(*flags)
    job.wait_told("step", 5 if end == "SIGTERM" else 3, step=8)
    job.signal(signal.SIGTERM) if end == "SIGTERM" else lab.touch("done")
    assert job.wait() == (143 if end == "SIGTERM" else 0)
    again = lab.start(*flags)
    for line in again.wait_told("loaded", 5):
        done = [each["step"] for each in job.told("step", unit=line["unit"], rank=line["rank"])]
        assert (line["who"], line["steps"]) == (f"{line['role']}{line['rank']}", done)


def test_a_job_without_a_folder_says_how_to_resume(lab):
    flag = job_file(lab, SAVE, learner={}, actor=actors())
    job = lab.start(flag)
    job.wait_told("saved", 3)
    lab.touch("done")
    assert job.wait() == 0 and job.stderr.count("checkpoints go to") == 1
    folder = re.search(r"to resume, add --checkpoint-dir (\S+)", job.stderr)[1]
    assert lab.run(flag, f"--checkpoint-dir={folder}").told("up", role="learner", step=1)


@pytest.mark.parametrize(
    ("before", "after", "found"),
    [
        (None, {}, "saved"),
        ({}, {"replicas": 2}, "saved/learner"),
        ({"restart": "worker"}, {}, "saved/learner/0"),
    ],
)
def test_a_changed_job_does_not_start_from_scratch_beside_its_checkpoints(lab, before, after, found):
    body = "from elaunch import checkpoint; checkpoint.latest() or checkpoint.save(1, 1)"
    first = lab.script(body) if before is None else job_file(lab, body, learner=before)
    lab.run("--checkpoint-dir=saved", first)
    job = lab.run("--checkpoint-dir=saved", job_file(lab, body, learner=after), status=2)
    assert f"would not resume from the checkpoints in {lab.folder / found}. " in job.stderr


def test_two_roles_do_not_share_a_folder(lab):
    job = lab.run(job_file(lab, a={"checkpoint_dir": "saved"}, b={"checkpoint_dir": "./saved/"}), status=2)
    assert "roles a and b would both save in" in job.stderr


@pytest.mark.parametrize(
    ("unit", "end"), [("learner", "success"), ("actor:0", "success"), ("actor:0", "SIGTERM")]
)
def test_an_agent_that_is_killed_while_it_stores_the_last_checkpoint_is_no_success(lab, s3, unit, end):
    lab.env |= s3.variables()
    flag = job_file(lab, SAVE, learner={}, actor=actors(nproc_per_node=1))
    job = lab.start(flag, f"--checkpoint-dir=s3://{s3.new_bucket()}", "--log-dir=logs")
    job.wait_told("saved", 2)
    s3.process.send_signal(signal.SIGSTOP)
    try:
        lab.touch("save2")
        job.wait_told("saved", 2, step=2)
        job.signal(signal.SIGTERM) if end == "SIGTERM" else lab.touch("done")
        pids = {line["pid"] for line in job.told("up")}
        job._wait_for(lambda: not pids & {process.pid for process in job.tree()}, "the end of the workers")
        agent_of(job, unit).kill()
    finally:
        s3.process.send_signal(signal.SIGCONT)
    assert job.wait() == 74 and re.search(f"{unit}.* before its last checkpoint was known", job.stderr)


@pytest.mark.parametrize("end", ["success", "SIGTERM"])
def test_every_unit_says_where_its_unstored_checkpoint_is(lab, end):
    job = lab.start(job_file(lab, SAVE, learner={}, actor=actors(nproc_per_node=1)), "--checkpoint-dir=saved")
    job._wait_for(lambda: len(list(lab.folder.glob("saved/**/step-*/rank-0.json"))) == 2, "stored steps")
    (lab.folder / "saved").rename(lab.folder / "moved")
    lab.touch("saved")  # It is no folder, so nothing more can be stored.
    lab.touch("save2")
    job.wait_told("saved", 2, step=2)
    job.signal(signal.SIGTERM) if end == "SIGTERM" else lab.touch("done")
    assert job.wait() == 74
    assert len(list(lab.folder.glob("rescued-checkpoints/**/step-*2-*"))) == 2
    for unit in ("learner", "actor:0"):
        assert re.search(rf"\b{unit}: .*rescued-checkpoints", job.stderr), job.stderr


def start_nodes(lab, count, *flags):
    flags = [*flags, f"--nnodes={count}", "--rdzv-conf=lease_ttl=2", *embedded_flags()]
    return [
        lab.start(*flags, f"--node-rank={rank}", env={"ELAUNCH_TOKEN": lab.mark}) for rank in range(count)
    ]


def test_a_role_that_is_slow_to_stop_moves_only_once_its_last_save_is_stored(lab):
    body = """
        from elaunch import checkpoint
        from elaunch.worker import should_stop
        saved = checkpoint.latest()
        should_stop()
        tell("up", step=saved and saved.step)
        if not saved:
            while not should_stop():
                time.sleep(0.01)
            time.sleep(30)  # This is longer than a node may take to end a round, and then to count as gone.
            checkpoint.save(1, 1)
        """
    flag = job_file(lab, body, learner={"nnodes": 1, "shutdown_timeout": 100})
    old, new = start_nodes(lab, 2, flag, "--checkpoint-dir=saved", "--shutdown-timeout=1")
    old.wait_told("up")
    old.signal(signal.SIGTERM)
    assert new.wait_told("up")[0]["step"] == 1 and [old.wait(), new.wait()] == [143, 0]


def test_a_finished_role_runs_again_if_its_node_is_lost_while_it_stores(lab, s3):
    lab.env |= s3.variables()
    flag = job_file(lab, SAVE, other={"nnodes": 1}, learner={"nnodes": 1})
    folder = f"--checkpoint-dir=s3://{s3.new_bucket()}"
    staying, lost = start_nodes(lab, 2, flag, folder, "--log-dir=logs")
    (line,) = lost.wait_told("saved", role="learner")
    s3.process.send_signal(signal.SIGSTOP)
    try:
        lab.touch("save2")
        lost.wait_told("saved", step=2)
        lab.touch("done")
        lost._wait_for(lambda: line["pid"] not in [each.pid for each in lost.tree()], "the learner's end")
        lost.signal_node(signal.SIGKILL)
        staying.wait_said("is gone")
    finally:
        s3.process.send_signal(signal.SIGCONT)
    staying.wait_told("up", role="learner")


def test_saves_outlast_a_pause_and_a_signal_to_every_node(lab, ctl):
    lab.env["END"] = "SIGTERM"
    flags = [
        job_file(lab, SUM.replace('wait_for("never")', "pass"), learner={}, actor=actors(nproc_per_node=1))
    ]
    flags += ["--checkpoint-dir=saved"]
    nodes = start_nodes(lab, 2, *flags)
    for node in nodes:
        node.wait_told("step", 2, step=5)
    ctl("pause")
    ctl.status(until=lambda status: status["standby"])
    ctl("resume")
    for node in nodes:
        for line in node.wait_told("loaded", 4)[2:]:
            node.wait_told("step", unit=line["unit"], step=len(line["steps"]) + 5)
    for node in nodes:
        node.signal(signal.SIGTERM)
    assert [node.wait() for node in nodes] == [143, 143]
    done = [line for node in nodes for line in node.told("step")]
    for line in [line for node in start_nodes(lab, 2, *flags) for line in node.wait_told("loaded", 2)]:
        own = [each["step"] for each in done if (each["unit"], each["rank"]) == (line["unit"], line["rank"])]
        assert line["steps"] == own == list(range(1, len(own) + 1))


def test_a_rollback_of_one_role_outlasts_a_restart_of_the_job(lab, ctl):
    flag = job_file(lab, SAVE, learner={}, actor=actors(nproc_per_node=1))
    job = lab.start(flag, "--checkpoint-dir=saved", "--checkpoint-every=0")
    job.wait_told("saved", 2)
    job._wait_for(lambda: list(lab.folder.glob("saved/learner/step-*1-*/rank-0.json")), "a stored step")
    lab.touch("save2")
    job.wait_told("saved", 2, step=2)
    (lab.folder / "save2").unlink()
    ctl("rollback", "--role=learner", "1", "--", "--lr=0.1")
    assert [(line["role"], line["step"]) for line in job.wait_told("up", round=1)] == [("learner", 1)]
    ctl("restart")
    last = {line["role"]: (line["step"], line["args"]) for line in job.wait_told("up", 5)}
    assert last == {"learner": (1, ["--lr=0.1"]), "actor": (2, [])}
    listed = json.loads(ctl("checkpoints", "saved/actor/0", "--json").stdout)["checkpoints"]
    assert listed[-1]["step"] == 2
