"""Jobs of several nodes that were given no token."""

import os
import re
import signal

import pytest

from tests.checkpoints.rig import ON_REQUEST, on_tmpfs, save, start_node, stored_steps
from tests.support.agents import ELAUNCH, UNTIL_DONE, embedded_flags
from tests.support.waiting import free_port, wait_until

CONF = "--rdzv-conf=lease_ttl=3,quiet_window=0.2,cool_down=0"
TELLS_KEY = f"tell('key', key=os.environ.get('ELAUNCH_ROUND_KEY')); {UNTIL_DONE}"
# The weights depend on every step, in order, and not on the number of nodes. Each rank has a part of the state.
TRAINING = """
import numpy as np
from elaunch import checkpoint
from elaunch.store import connect

step, weights, store = 0, np.ones(60_000), connect()
if saved := checkpoint.latest():
    step, weights = saved.step, np.concatenate([saved.load(rank=r) for r in range(saved.world_size)])
tell("up", step=step)
while step < 40:
    step += 1
    weights = np.sin(weights * step + np.arange(60_000))
    time.sleep(float(sys.argv[1]))
    if store.add(f"at-{step}", 1) == WORLD:
        store.set(f"passed-{step}", b"")
    store.get(f"passed-{step}")
    checkpoint.save(step, np.array_split(weights, WORLD)[RANK])
    tell("step", step=step)
tell("result", weights=weights.sum())
"""


def keys_of(nodes, world=2):
    return {node.wait_told("key", world=world)[-1]["key"] for node in nodes}


def finish(lab, nodes):
    lab.touch("done")
    assert [node.wait() for node in nodes] == [0] * len(nodes)
    (lab.folder / "done").unlink()


def secret_of(folder):
    [path] = folder.glob(".elaunch/secret-*")
    return path.read_text().split()[-1]


@pytest.mark.slow
def test_a_killed_node_costs_at_most_two_steps(lab, rendezvous):
    script = lab.script(TRAINING)
    [undisturbed] = lab.run("--checkpoint-dir=undisturbed", script, 0).told("result")
    flags = [*rendezvous, CONF, "--nnodes=2:3", "--max-restarts=1", "--checkpoint-dir=stored", script, 0.25]
    first = lab.start(*flags)
    first.wait_said("waiting")
    second, third = lab.start(*flags), lab.start(*flags)
    wait_until(lambda: len(third.told("step", world=3)) >= 15, lambda: third)
    first.signal_node(signal.SIGKILL)  # It hosts the embedded coordinator.
    assert [second.wait(), third.wait()] == [0, 0]
    resumed = second.told("up")[-1]
    reached = max(each["step"] for each in second.told("step") if each["round"] < resumed["round"])
    assert resumed["world"] == 2 and reached - resumed["step"] <= 2
    assert [node.told("result")[0]["weights"] for node in (second, third)] == [undisturbed["weights"]] * 2


@pytest.mark.slow("etcd")
def test_a_shared_folder_closes_the_job_to_all_who_cannot_read_it(lab, ctl, rendezvous):
    flags, script = [*rendezvous, CONF, "--nnodes=2:3"], lab.script(TELLS_KEY)
    nodes = [lab.start(*flags, "--checkpoint-dir=stored", script) for _ in range(2)]
    [key] = keys_of(nodes)
    assert key and not [node for node in nodes if "unauthenticated" in node.stderr]
    assert "give this node the same folder" in lab.run(*flags, script, status=2).stderr
    elsewhere = ctl.host("elsewhere")
    assert "secret" in ctl("logs", *rendezvous, env=elsewhere, status=1).stderr
    assert key in ctl("logs", *rendezvous, "--checkpoint-dir=stored", env=elsewhere).stdout
    finish(lab, nodes)
    assert [len(node.told("key")) for node in nodes] == [1, 1]


@pytest.mark.slow("etcd", "three", "none")
@pytest.mark.parametrize(
    "folders", ["ab", "aab", "a-", "-a"], ids=["two", "three", "then none", "none first"]
)
def test_nodes_that_share_no_folder_run_without_a_secret(lab, ctl, rendezvous, folders):
    flags, script = [*rendezvous, CONF, f"--nnodes={len(folders)}", "--log-dir=logs"], lab.script(TELLS_KEY)
    hook, nodes = "--on-event=cat >> events", []
    for folder in folders:
        nodes.append(lab.start(*flags, hook, *[f"--checkpoint-dir={folder}"] * (folder != "-"), script))
        nodes[-1].wait_said("waiting|round 0")
    assert keys_of(nodes, len(folders)) == {None}
    assert ctl.status(*rendezvous, "--checkpoint-dir=a", env=ctl.host("elsewhere"))["round"] == 0
    finish(lab, nodes)
    assert all("unauthenticated" in node.stderr and "dropped" not in node.stderr for node in nodes)
    assert (lab.folder / "events").read_text().count('"event":"verdict"') == 1
    assert "succeeded" in ctl("report", "logs", "--json").stdout


@pytest.mark.slow
def test_folders_of_one_name_on_each_nodes_own_disk(lab, rendezvous):
    command = [ELAUNCH, *rendezvous, CONF, "--nnodes=4", "--checkpoint-dir=stored", lab.script(TELLS_KEY)]
    nodes = [lab.spawn(*on_tmpfs("size=1m", *command)) for _ in range(4)]
    assert keys_of(nodes, 4) == {None}
    finish(lab, nodes)


@pytest.mark.slow
def test_a_job_that_runs_alone_saves_and_makes_way_for_a_node_without_its_secret(lab, rendezvous):
    flags, script = [*rendezvous, CONF, "--nnodes=1:2"], lab.script(ON_REQUEST)
    first = start_node(lab, *flags, "--checkpoint-dir=stored", script)
    first.wait_told("up")
    save(lab, first, 1, 2)
    # The same folder, but seen by a user who would not use that secret.
    [path] = lab.folder.glob("stored/.elaunch/secret-*")
    os.chown(path, 4242, -1)
    second = start_node(lab, *flags, "--checkpoint-dir=stored", script)
    assert [node.wait_told("up", world=2)[0]["step"] for node in (first, second)] == [2, 2]
    assert first.told("up", world=2)[0]["restarts"] == 0
    finish(lab, [first, second])


@pytest.mark.slow
def test_a_given_token_is_never_given_up(lab, rendezvous):
    flags = [*rendezvous, CONF, "--nnodes=1:2", "--checkpoint-dir=stored", lab.script(TELLS_KEY)]
    first = lab.start(*flags, env={"ELAUNCH_TOKEN": "a secret of this test"})
    first.wait_told("key")
    assert not (lab.folder / "stored").exists()
    assert "another token" in lab.run(*flags, status=2).stderr
    finish(lab, [first])
    assert len(first.told("key")) == 1


@pytest.mark.slow
def test_a_node_that_replaces_the_host_of_an_open_job_gives_its_secret_up(lab):
    flags, script = (
        [f"--master-port={free_port()}", CONF, "--nnodes=2", "--max-restarts=1"],
        lab.script(TELLS_KEY),
    )
    nodes = [
        lab.start(*flags, f"--node-rank={rank}", f"--checkpoint-dir={rank}", script) for rank in range(2)
    ]
    assert keys_of(nodes) == {None}
    nodes[0].signal_node(signal.SIGKILL)
    nodes[0].wait()
    nodes[0] = lab.start(*flags, "--node-rank=0", "--checkpoint-dir=new", script)
    assert keys_of(nodes[:1]) == {None} and nodes[1].wait_told("key", 2)
    finish(lab, nodes)


@pytest.mark.slow
def test_the_secret_outlasts_pruning_and_a_requeue_and_is_shown_nowhere(lab, ctl):
    script = lab.script(
        """
        import numpy as np
        from elaunch import checkpoint
        tell("key", key=os.environ.get("ELAUNCH_ROUND_KEY"), environment=dict(os.environ))
        saved = checkpoint.latest()
        if "--read" not in sys.argv:
            checkpoint.save(saved.step + 1 if saved else 1, None if RANK else {"model": {"w": np.ones(3)}})
        """
    )
    flags = ["--nnodes=2", "--checkpoint-dir=stored", "--checkpoint-keep=1", "--log-dir=logs", script]
    mount = 'mount --bind -o ro stored stored && exec "$@"'
    secrets = set()
    for prefix, words in [((), ()), ((), ()), (("unshare", "--mount", "sh", "-c", mount, "sh"), ["--read"])]:
        job = embedded_flags()
        nodes = [lab.spawn(*prefix, ELAUNCH, *job, *flags, *words) for _ in range(2)]
        assert [node.wait() for node in nodes] == [0, 0] and None not in keys_of(nodes)
        secrets.add(secret_of(lab.folder / "stored"))
    assert stored_steps(lab.folder / "stored") == [2] and len(secrets) == 1
    assert "secret" not in ctl("checkpoints", "stored", "--verify", "--json").stdout.replace(
        str(lab.folder), ""
    )
    ctl("export", "stored", "model.safetensors")
    ctl("report", "logs", "--html=report.html")
    files = [path for path in lab.folder.rglob("*") if path.is_file()]
    assert [
        path.parent.name
        for path in files
        if secrets & set(re.findall(r"[0-9a-f]{64}", path.read_text("latin-1")))
    ] == [".elaunch"]


@pytest.mark.slow
@pytest.mark.parametrize("folder", [[], ["--checkpoint-dir=script.py/stored"]], ids=["default", "unusable"])
def test_without_a_usable_folder_a_job_is_open_and_makes_nothing(lab, folder):
    flags = [*embedded_flags(), "--nnodes=2", *folder, lab.script(TELLS_KEY)]
    nodes = [lab.start(*flags) for _ in range(2)]
    assert keys_of(nodes) == {None}
    finish(lab, nodes)
    assert ("no secret can be kept in" in nodes[0].stderr) == bool(folder)
    assert not (lab.folder / "checkpoints").exists() and not list(lab.folder.rglob("secret*"))


@pytest.mark.slow
@pytest.mark.parametrize("homes", ["aa", "ab"], ids=["shared", "own"])
def test_under_slurm_a_job_without_a_folder_keeps_its_secret_in_the_users_home(lab, ctl, homes):
    step = {"JOB_ID": "41", "STEP_ID": "0", "STEP_NUM_TASKS": "2", "STEP_NUM_NODES": "2"}
    flags, nodes = embedded_flags(), []
    for task, home in enumerate(homes):
        env = {f"SLURM_{name}": value for name, value in (step | {"PROCID": str(task)}).items()}
        nodes.append(
            lab.start(
                *flags,
                lab.script(TELLS_KEY, f"{task}.py"),
                env=env | {"XDG_CACHE_HOME": str(lab.folder / home)},
            )
        )
    [key] = keys_of(nodes)
    assert bool(key) == (homes == "aa")
    login_node = ctl.host("login") | {"XDG_CACHE_HOME": str(lab.folder / "a")}
    assert len(ctl.status(*flags, env=login_node)["workers"]) == 2
    finish(lab, nodes)
    assert not (lab.folder / "checkpoints").exists()
