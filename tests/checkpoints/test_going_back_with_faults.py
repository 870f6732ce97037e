"""The last finite checkpoint and a rollback outlast storage that fails, stops and requeues."""

import shutil
import signal
import sys

import psutil
import pytest

from tests.checkpoints.rig import (
    SECRET,
    Mount,
    flip_byte,
    holder_of,
    kill_worker,
    next_start,
    on_tmpfs,
    save,
    start_node,
    start_nodes,
    stored_steps,
    wait_safe,
    with_constants,
)
from tests.checkpoints.test_holder_deaths import in_holders
from tests.support.s3 import Proxy, S3Server
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

# Steps above the first argument have NaN. With "fragile", the script fails as soon as it has such a state.
DIVERGES = """
    import numpy as np
    from elaunch import checkpoint
    if "lingers" in sys.argv:
        signal.signal(signal.SIGTERM, lambda *_: tell("told"))
    if "stumbles" in sys.argv and not ROUND:
        sys.exit(1)
    saved = checkpoint.latest()
    step, state = (saved.step, saved.load(rank=0)) if saved else (0, np.ones(9))
    tell("up", step=step)
    while not os.path.exists("done"):
        if os.path.exists(f"save-{ROUND}-{step + 1}"):
            step += 1
            state[4] += np.nan if step > int(sys.argv[1]) else 1
            checkpoint.save(step, state)
        if "fragile" in sys.argv and np.isnan(state[4]):
            sys.exit("the loss is NaN")
        time.sleep(0.01)
"""


def start(lab, *flags, arguments=(3,), env=None):
    for path in [*lab.folder.glob("save-*"), *lab.folder.glob("done")]:
        path.unlink()
    flags, env = ["--checkpoint-dir=stored", *flags], env or with_constants(lab, WRITE_PATIENCE_S=1)
    agent = start_node(lab, *flags, lab.script(DIVERGES), *arguments, env=env)
    agent.wait_told("up")
    return agent


def next_run_resumes(lab, *flags):
    agent = start(lab, *flags)
    lab.touch("done")
    assert agent.wait() == 0
    return agent.told("up")[0]["step"]


def diverge_while_storage_fails(lab, env=None):
    """Return a job that has stored step 1, and holds the finite step 3 and the marked step 5."""
    mount, agent = Mount(lab), start(lab, "--max-restarts=1", env=env)
    save(lab, agent, 1, place="storage")
    mount.fail()
    save(lab, agent, 2, 3, 4, 5)
    return mount, agent


@pytest.mark.parametrize(("goes_back", "rescued"), [(False, [3, 5]), (True, [3])])
def test_the_last_finite_step_is_rescued(lab, goes_back, rescued):
    _, agent = diverge_while_storage_fails(lab)
    if goes_back:
        assert next_start(agent, lambda: kill_worker(agent)) == 3
    agent.signal(signal.SIGTERM)
    assert agent.wait() == 74 and stored_steps(lab.folder / "rescued-checkpoints") == rescued


def test_the_last_finite_step_is_rescued_when_no_holder_lives(lab):
    _, agent = diverge_while_storage_fails(lab, in_holders(lab, "    os.path.exists('die') and os._exit(1)"))
    lab.touch("die")
    holder_of(agent).kill()
    assert agent.wait() == 74 and stored_steps(lab.folder / "rescued-checkpoints") == [3, 4, 5]


def test_the_last_finite_step_outlasts_a_planned_restart(lab, ctl):
    mount, agent = diverge_while_storage_fails(lab)
    assert next_start(agent, lambda: ctl("restart")) == 5
    save(lab, agent, 6, 7, 8, 9)
    mount.mend()
    assert next_start(agent, lambda: kill_worker(agent)) == 3


def test_a_paused_job_stores_the_last_finite_step(lab, ctl):
    mount, agent = diverge_while_storage_fails(lab)
    ctl("pause")
    mount.mend()
    wait_until(lambda: list(mount.real.glob("step-*05-*/rank-0.json")), lambda: agent)
    agent.signal_node(signal.SIGKILL)
    assert stored_steps(mount.real) == [1, 3, 5]


@pytest.mark.parametrize("saves_again", [False, True])
def test_a_run_that_fails_on_nan_sends_the_next_one_back(lab, saves_again):
    stop_on_nan(lab)
    agent = start(lab, "--checkpoint-every=0", arguments=(3, "sturdy" if saves_again else "fragile"))
    if saves_again:
        save(lab, agent, 5, place="storage")
        agent.signal_node(signal.SIGKILL)
    assert agent.wait() != 0 and agent.told("up")[0]["step"] == 4
    assert next_run_resumes(lab) == 3


def stop_on_nan(lab):
    agent = start(lab)
    save(lab, agent, 1, 2, 3, 4)
    agent.signal(signal.SIGTERM)
    assert agent.wait() == 143


@pytest.mark.parametrize("then", ["stops", "restarts"])
@pytest.mark.parametrize("has_saved", [True, False])
def test_a_failure_on_nan_counts_though_the_next_round_ends_before_it_has_chosen(lab, ctl, has_saved, then):
    code = """
    from elaunch.agent.checkpoints.rules.selection import Selection
    async def make(self, real=Selection.make):
        if self._round.key[1] == 1:
            open("choosing", "w").close()
            await self._state.while_in(self._round, bool)
        return await real(self)
    Selection.make = make
"""
    if not has_saved:
        stop_on_nan(lab)
    agent = start(lab, "--max-restarts=1", env=in_holders(lab, code))
    if has_saved:
        save(lab, agent, 1, 2, 3, 4)
    kill_worker(agent)
    wait_until((lab.folder / "choosing").exists, lambda: agent)
    if then == "restarts":
        assert next_start(agent, lambda: ctl("restart")) == 3
    agent.signal(signal.SIGTERM)
    assert agent.wait() == 143 and next_run_resumes(lab) == 3


def refusing_claims(lab):
    """Return the variables under which holders cannot write a claim while the file `refuse` is there."""
    code = """
    from elaunch.agent.checkpoints.rules import outcome
    from elaunch.checkpoint.repository import Repository
    def put_claim(self, claim, real=Repository.put_claim):
        if os.path.exists("refuse"):
            open(f"refused-{claim.state}", "w").close()
            raise OSError(5, "Input/output error")
        real(self, claim)
    Repository.put_claim, outcome.WRITE_PATIENCE_S = put_claim, 3
"""
    return in_holders(lab, code)


@pytest.mark.parametrize(
    "then", ["fails", "goes back and is killed", "goes back and stops", "is never mended"]
)
def test_the_record_of_a_failure_on_nan_is_tried_again_or_reported(lab, then):
    stop_on_nan(lab)
    agent = start(lab, f"--max-restarts={int('goes back' in then)}", env=refusing_claims(lab))
    lab.touch("refuse")
    if "goes back" in then:
        assert next_start(agent, lambda: kill_worker(agent)) == 3
        agent.wait_said("the failure on step 4 is not in storage")
    else:
        kill_worker(agent)
    if then == "is never mended":
        assert agent.wait() == 137 and "The next run may load that step again" in agent.stderr
        return
    if then == "goes back and stops":
        agent.signal(signal.SIGTERM)
        wait_until(lambda: not psutil.pid_exists(agent.told("up")[-1]["pid"]), lambda: agent)
        (lab.folder / "refused-ended").unlink()
    wait_until((lab.folder / "refused-ended").exists, lambda: agent)
    (lab.folder / "refuse").unlink()
    if then == "goes back and is killed":
        [claim] = lab.folder.glob("stored/.elaunch/*.json")
        wait_until(lambda: b'"stopped_at":null' in claim.read_bytes(), lambda: agent)
        agent.signal_node(signal.SIGKILL)
    assert agent.wait() != 0 and next_run_resumes(lab) == 3


@pytest.mark.parametrize("then", ["is mended", "loses its holder", "is never mended"])
def test_a_planned_stop_on_nan_is_recorded_in_spite_of_faults_or_reported(lab, then):
    agent = start(lab, env=refusing_claims(lab))
    save(lab, agent, 1, place="storage")
    save(lab, agent, 2, 3, 4)
    holder = holder_of(agent)
    lab.touch("refuse")
    agent.signal(signal.SIGTERM)
    wait_until((lab.folder / "refused-ended").exists, lambda: agent)
    if then == "is never mended":
        assert agent.wait() == 74 and "--resume-from" in agent.stderr
        return
    if then == "loses its holder":
        holder.kill()
    (lab.folder / "refuse").unlink()
    assert agent.wait() == 143 and next_run_resumes(lab) == 4


def test_a_failure_on_nan_is_remembered_after_the_job_has_gone_back(lab):
    stop_on_nan(lab)
    reader = start(lab, "--max-restarts=1", arguments=(3, "stumbles"))
    lab.touch("done")
    assert reader.wait() == 0 and reader.told("up")[0]["step"] == 3
    agent = start(lab, "--max-restarts=1")
    assert next_start(agent, lambda: kill_worker(agent)) == 3
    kill_worker(agent)
    assert agent.wait() == 137 and next_run_resumes(lab) == 3


@pytest.mark.parametrize("later_size", [1, 2])
def test_a_resume_does_not_make_nan_the_baseline(lab, later_size):
    body = """
        import numpy as np
        from elaunch import checkpoint
        step = saved.step + 1 if (saved := checkpoint.latest()) else 1
        name = f"{['embedding', 'head'][RANK]} of {'ab'[WORLD - 1]}"
        checkpoint.save(step, {name: np.full(4, np.nan if saved and RANK == WORLD - 1 else 1.0)})
    """
    for size in (2, later_size):
        agent = lab.run(f"--nproc-per-node={size}", "--checkpoint-dir=stored", lab.script(body))
    assert "step 2 has NaN" in agent.stderr


def test_a_node_that_was_frozen_does_not_repeat_a_rollback_over_later_runs(lab, ctl, etcd):
    flags = ["--checkpoint-dir=stored", "--checkpoint-every=0", lab.script(DIVERGES), 99]
    (first, frozen), _ = start_nodes(lab, etcd, 2, *flags, nnodes="1:2")
    save(lab, first, 1, 2, 3, place="storage")
    next_start(first, lambda: frozen.signal_node(signal.SIGSTOP))
    job = [word for word in first.process.args if word.startswith("--rdzv")]
    assert next_start(first, lambda: ctl("rollback", "2", *job, env=SECRET)) == 2
    for steps in ((3, 4), (5, 6, 7), (8, 9)):
        agent = first if steps[0] == 3 else start(lab, "--checkpoint-every=0", arguments=(99,))
        save(lab, agent, *steps, place="storage")
        lab.touch("done")
        assert agent.wait() == 0
    frozen.signal_node(signal.SIGCONT)
    assert frozen.wait() == 0 and next_run_resumes(lab) == 9


def test_a_full_disk_keeps_the_last_finite_step_that_is_not_damaged(lab):
    body = """
        import glob, os, numpy as np
        from elaunch import checkpoint
        for step in range(1, 6):
            checkpoint.save(step, np.full(2**17, np.nan if step > 2 else 1.0))
            if step == 2:
                os.pwrite(os.open(glob.glob("stored/step-*02-*/*.safetensors")[0], os.O_WRONLY), b"?", 5000)
    """
    lab.env["ELAUNCH_CHECKPOINT_DIR"] = "stored"
    run = lab.spawn(
        *on_tmpfs("size=3700k", sys.executable, lab.script(body, prelude=""), afterwards="ls stored")
    )
    run.wait()
    assert "step-000000001-" in run.stdout and "step-000000003-" in run.stdout


def test_a_rollback_holds_though_the_job_is_stopped_before_its_next_round(lab, ctl):
    agent = start(lab, "--checkpoint-every=0", arguments=(99, "lingers"))
    save(lab, agent, 1, 2, 3, place="storage")
    ctl("rollback", "1")
    agent.wait_told("told")
    agent.signal(signal.SIGTERM)
    agent.wait_said("SIGTERM")
    lab.touch("done")
    assert agent.wait() == 143 and len(agent.told("up")) == 1
    assert next_run_resumes(lab) == 1


@pytest.mark.parametrize("end", ["mended and killed", "stopped"])
def test_a_rollback_that_storage_does_not_take_is_tried_again_or_reported(lab, ctl, tmp_path_factory, end):
    with S3Server(tmp_path_factory.mktemp("s3")) as server, Proxy(server) as proxy:
        lab.env |= server.variables(proxy.url)
        flag = f"--checkpoint-dir=s3://{server.new_bucket()}/run"
        agent = start(lab, flag, "--checkpoint-every=0")
        save(lab, agent, 1, 2, 3, place="storage")
        proxy.refuse = lambda verb, path: (
            (403, "AccessDenied") if verb == "PUT" and ".elaunch" in path else None
        )
        assert next_start(agent, lambda: ctl("rollback", "1")) == 1
        agent.wait_said("the rollback is not in storage")
        if end == "stopped":
            agent.signal(signal.SIGTERM)
            assert agent.wait() == 74 and "a new --checkpoint-dir, and --resume-from s3://" in agent.stderr
            return
        proxy.refuse = lambda *_: None
        wait_until(lambda: "passed over" in ctl("checkpoints", flag.partition("=")[2]).stdout, lambda: agent)
        agent.signal_node(signal.SIGKILL)
        assert next_run_resumes(lab, flag) == 1


@pytest.mark.parametrize("then", ["goes on", "restarts", "ends", "is stopped", "never recovers"])
def test_multiples_wait_in_memory_for_storage(lab, then):
    mount = Mount(lab)
    agent = start(
        lab, "--checkpoint-keep-every=3", "--checkpoint-keep=1", "--max-restarts=1", arguments=(99,)
    )
    save(lab, agent, 1, place="storage")
    mount.fail()
    for step in range(2, 11):
        lab.touch(f"save-0-{step}")
    wait_safe(agent, 10)
    if then == "restarts":
        assert next_start(agent, lambda: kill_worker(agent)) == 10
    if then != "never recovers":
        mount.mend()
    if then in ("goes on", "restarts"):
        wait_until(lambda: list(mount.real.glob("step-*09-*/rank-0.json")), lambda: agent)
    agent.signal(signal.SIGTERM) if then == "is stopped" else lab.touch("done")
    assert agent.wait() == {"is stopped": 143, "never recovers": 74}.get(then, 0)
    folder = lab.folder / "rescued-checkpoints" if then == "never recovers" else mount.real
    assert set(stored_steps(folder)) - {1} == {3, 6, 9, 10}


@pytest.mark.parametrize("is_paused", [False, True])
def test_a_multiple_that_storage_refuses_holds_up_no_later_step(lab, ctl, is_paused):
    agent = start(lab, "--checkpoint-keep-every=2", "--checkpoint-every=0", arguments=(99,))
    save(lab, agent, 1, place="storage")
    [first] = lab.folder.glob("stored/step-*")
    (blocker := first.with_name(first.name.replace("1-1.0.1-", "2-1.0.2-"))).touch()
    save(lab, agent, 2)
    save(lab, agent, 3, place="storage")
    if is_paused:
        ctl("pause")
        agent.wait_said("is paused")
    blocker.unlink()
    wait_until((blocker / "rank-0.json").exists, lambda: agent)


def test_a_node_that_leaves_with_the_only_copy_of_a_multiple_stores_it(lab, etcd):
    mount, flags = (
        Mount(lab),
        ["--checkpoint-dir=stored", "--checkpoint-keep-every=2", "--checkpoint-copies=1"],
    )
    (stays, leaves), _ = start_nodes(lab, etcd, 2, *flags, lab.script(DIVERGES), 99, nnodes="1:2")
    save(lab, stays, 1, place="storage")
    mount.fail()
    save(lab, stays, 2, 3, 4, 5)
    leaves.signal(signal.SIGTERM)
    mount.mend()
    assert leaves.wait() == 143 and {2, 4, 5} <= set(stored_steps(mount.real))


def test_no_rank_skips_a_multiple_however_fast_it_saves(lab):
    body = "from elaunch import checkpoint\nfor step in range(1, 351): checkpoint.save(step, [RANK, step])"
    lab.run("--nproc-per-node=2", "--checkpoint-dir=stored", "--checkpoint-keep-every=100", lab.script(body))
    assert {100, 200, 300, 350} <= set(stored_steps(lab.folder / "stored"))


def test_a_rollback_outlasts_damage_to_its_claim_and_not_the_removal_of_its_steps(lab, ctl):
    agent = start(lab, "--checkpoint-every=0")
    save(lab, agent, 1, 2, 3, place="storage")
    before = set(lab.folder.glob("stored/.elaunch/*.json"))
    assert next_start(agent, lambda: ctl("rollback", "1")) == 1
    agent.signal(signal.SIGTERM)
    assert agent.wait() == 143
    [claim] = set(lab.folder.glob("stored/.elaunch/*.json")) - before
    flip_byte(claim, 150)
    assert next_run_resumes(lab) == 1
    for step in lab.folder.glob("stored/step-*"):
        shutil.rmtree(step)
    save(lab, start(lab, "--checkpoint-every=0"), 1, 2, 3, place="storage")
    assert "passed over" not in ctl("checkpoints", "stored").stdout
