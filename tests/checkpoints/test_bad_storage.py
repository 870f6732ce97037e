"""Jobs whose folder is full, read-only or away."""

import os
import re
import shutil
import signal

import pytest

from tests.checkpoints.rig import (
    ON_REQUEST,
    STATES,
    Mount,
    kill_worker,
    on_tmpfs,
    save,
    start_node,
    stored_steps,
    wait_safe,
    with_constants,
)
from tests.support.agents import ELAUNCH

ONE_MORE = f"{STATES}\nstep = resume() + 1\ncheckpoint.save(step, state(step))"


@pytest.mark.slow
def test_a_run_waits_for_a_folder_that_cannot_be_read_and_then_fails(lab):
    mount, flags = Mount(lab), ["--checkpoint-dir=stored", lab.script(ONE_MORE)]
    lab.run(*flags)
    mount.fail()
    waiting = lab.start(*flags)
    waiting.wait_said("link to nowhere.*Waiting for that")
    mount.mend()
    assert waiting.wait() == 0 and waiting.told("up")[0]["step"] == 1

    mount.fail()
    failed = lab.run(*flags, status=1, env=with_constants(lab, READ_PATIENCE_S=0.3))
    assert not failed.told("up") and re.search(
        "CheckpointError: cannot read .*link to nowhere", failed.stderr
    )
    assert stored_steps(mount.real) == [1, 2]


@pytest.mark.parametrize("options", ["ro", "size=16k"])
def test_a_last_save_that_the_folder_will_not_take_goes_elsewhere(lab, options):
    command = on_tmpfs(
        options, ELAUNCH, "--nproc-per-node=2", "--checkpoint-dir=stored", lab.script(ONE_MORE)
    )
    agent = lab.spawn(*command, env=with_constants(lab, WRITE_PATIENCE_S=0.3))
    assert agent.wait() == 74 and ("cannot be written: its file system is read-only" in agent.stderr) == (
        options == "ro"
    )
    where = re.search(r"step 1, is not in storage: .* It is in (\S+) on node", agent.stderr.splitlines()[-1])[
        1
    ]
    shutil.copytree(where, lab.folder / "stored" / os.path.basename(where))
    assert lab.run("--checkpoint-dir=stored", "script.py").told("up")[0]["step"] == 1


@pytest.mark.parametrize("comes_back", [False, True])
def test_a_planned_stop_gives_143_only_if_the_folder_comes_back(lab, ctl, comes_back):
    mount, env = Mount(lab), with_constants(lab, WRITE_PATIENCE_S=60 if comes_back else 0.3)
    agent = start_node(lab, "--checkpoint-dir=stored", "--log-dir=logs", lab.script(ON_REQUEST), env=env)
    agent.wait_told("up")
    save(lab, agent, 1, place="storage")
    mount.fail()
    save(lab, agent, 2)
    agent.signal(signal.SIGTERM)
    agent.wait_said("wrote step 2 to")
    if comes_back:
        mount.mend()
    assert agent.wait() == (143 if comes_back else 74)
    assert stored_steps(mount.real) == [1, 2][: 1 + comes_back]
    assert stored_steps(lab.folder / "rescued-checkpoints") == [2]
    [result] = lab.folder.glob("logs/**/result.json")
    assert re.search(rf'"status": ?{agent.wait()}', result.read_text())


def test_a_held_job_keeps_trying_to_store(lab):
    mount = Mount(lab)
    agent = start_node(lab, "--checkpoint-dir=stored", "--hold-on-failure=600", lab.script(ON_REQUEST))
    agent.wait_told("up")
    save(lab, agent, 1, place="storage")
    mount.fail()
    save(lab, agent, 2)
    kill_worker(agent)
    agent.wait_said("step 2 is not in storage.*keeps trying")
    mount.mend()
    wait_safe(agent, 2, "storage")
    assert stored_steps(mount.real) == [1, 2]


@pytest.mark.parametrize(("size", "kept"), [("1500k", 3), ("900k", 2)])
def test_room_is_made_and_no_part_is_left(lab, size, kept):
    flags = ["--metrics-port=0", "--warm=off", "--checkpoint-dir=stored", "--checkpoint-every=0"]
    agent = lab.spawn(
        *on_tmpfs(f"size={size}", ELAUNCH, *flags, lab.script(ON_REQUEST), afterwards="cp -r stored copy")
    )
    agent.wait_told("up")
    save(lab, agent, *range(1, 8), place="storage")
    lab.touch("done")
    assert agent.wait() == 0 and "not in storage" not in agent.stderr
    assert stored_steps(lab.folder / "copy") == list(range(8 - kept, 8))


@pytest.mark.slow
def test_the_last_good_one_stays_when_there_is_no_room_for_two(lab):
    flags = ["--metrics-port=0", "--warm=off", "--checkpoint-dir=stored", "--checkpoint-every=0"]
    command = on_tmpfs("size=600k", ELAUNCH, *flags, lab.script(ON_REQUEST), afterwards="cp -r stored copy")
    agent = lab.spawn(*command, env=with_constants(lab, WRITE_PATIENCE_S=0.3))
    agent.wait_told("up")
    save(lab, agent, 1, place="storage")
    save(lab, agent, 2, 3, 4)
    lab.touch("done")
    assert agent.wait() == 74 and stored_steps(lab.folder / "rescued-checkpoints") == [4]
    assert len(stored_steps(lab.folder / "copy")) <= 2
    assert lab.run("--checkpoint-dir=copy", "script.py").told("up")[0]["step"] == 1


@pytest.mark.slow
def test_rounds_that_cannot_read_what_they_resume_from_do_not_go_back(lab):
    script = f"""{STATES}
saved = checkpoint.latest()
tell("found", step=saved.step)
if ROUND < 3:
    os.rename("stored", "away")
    try:
        saved.load()
    except checkpoint.CheckpointError:
        os.rename("away", "stored")
        sys.exit(1)
"""
    for _ in range(2):
        lab.run("--checkpoint-dir=stored", lab.script(ONE_MORE))
    env = with_constants(lab, READ_PATIENCE_S=0.01)
    agent = lab.run("--checkpoint-dir=stored", "--max-restarts=3", "--warm=off", lab.script(script), env=env)
    assert [told["step"] for told in agent.told("found")] == [2] * 4
