"""Jobs of several nodes that were given no token."""

import re
import signal
import sys

import pytest

from elaunch import linux
from elaunch.agent import found_secret
from elaunch.secret_file import note_use, was_used
from tests.checkpoints.rig import STATES, on_tmpfs, stored_steps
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
GREETS_ONCE = """
import asyncio, contextlib, socket, sys
from elaunch.net.channel import Channel
async def greet(sock):
    with contextlib.suppress(OSError):
        await Channel(*await asyncio.open_connection(sock=sock)).shake_hands("coordinator", None, dialled=False)
with socket.create_server(("127.0.0.1", int(sys.argv[1]))) as server:
    print("ready", file=sys.stderr, flush=True)
    sock, _ = server.accept()
asyncio.run(greet(sock))
"""
# Like any stranger who knows the job's id, it says ten times a second that the job runs elsewhere.
CLAIMS_THE_JOB = """
import asyncio, contextlib, sys
from elaunch.endpoints import parse_endpoint
from elaunch.net.channel import Channel
from elaunch.net.handshake import notice_key
async def main():
    print("ready", file=sys.stderr, flush=True)
    for _ in range(600):
        with contextlib.suppress(OSError):
            await Channel.connect(parse_endpoint(sys.argv[1]), "coordinator", notice_key("job"))
        await asyncio.sleep(0.1)
asyncio.run(main())
"""
NFS, EXT4 = 0x6969, 0xEF53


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


@pytest.mark.slow("etcd", "two", "three", "then")
@pytest.mark.parametrize(
    "folders", ["ab", "abc", "a-", "-a"], ids=["two", "three", "then none", "none first"]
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


def is_refused(lab, *flags):
    """Returns whether the job turns away a node without a folder, and one with another."""
    strangers = [lab.start(*folder, *flags) for folder in ([], [f"--checkpoint-dir=own{len(lab.agents)}"])]
    return all(node.wait() == 2 and "the same folder" in node.stderr for node in strangers)


@pytest.mark.slow
def test_a_job_that_runs_alone_keeps_its_secret_and_its_workers(lab, rendezvous):
    flags = [*rendezvous, CONF, "--nnodes=1:2", lab.script(TELLS_KEY)]
    first = lab.start("--checkpoint-dir=stored", *flags)
    [told] = first.wait_told("key")
    assert told["key"] and is_refused(lab, *flags)
    finish(lab, [first])
    assert first.told("key") == [told]


@pytest.mark.slow
def test_a_stranger_who_comes_before_the_second_node_does_not_open_the_job(lab, rendezvous):
    flags = [*rendezvous, "--rdzv-conf=lease_ttl=10", "--nnodes=2", lab.script(TELLS_KEY)]
    first = lab.start("--checkpoint-dir=stored", *flags)
    first.wait_said("1 of 2 nodes")
    stranger = lab.start(*flags)
    first.wait_said("a caller lacks the secret")
    nodes = [first, lab.start("--checkpoint-dir=stored", *flags)]
    assert None not in keys_of(nodes) and "does without" not in first.stderr
    assert stranger.wait() == 2 and not stranger.told("key")
    finish(lab, nodes)
    assert not list(lab.folder.glob("stored/.elaunch/secret.here-*"))


@pytest.mark.slow
def test_a_job_that_a_stranger_has_opened_takes_its_secret_back_when_its_other_nodes_come(lab, rendezvous):
    flags = [*rendezvous, CONF, "--nnodes=3", lab.script(TELLS_KEY)]
    first = lab.start("--checkpoint-dir=stored", *flags)
    first.wait_said("1 of 3 nodes")
    stranger = lab.start(*flags)
    stranger.wait_said("2 of 3 nodes")
    if "etcd" in rendezvous[0]:  # Whoever can write the job's keys can hold its id.
        stranger.signal(signal.SIGTERM)
        stranger.wait()
    nodes = [first, *(lab.start("--checkpoint-dir=stored", *flags) for _ in range(2))]
    assert None not in keys_of(nodes, 3) and "takes its secret back" in first.stderr
    assert not stranger.told("key")
    finish(lab, nodes)


@pytest.mark.slow
def test_a_node_that_could_run_alone_waits_for_one_that_shares_no_folder(lab, rendezvous):
    flags = [*rendezvous, "--rdzv-conf=lease_ttl=4,quiet_window=5", "--nnodes=1:2", lab.script(TELLS_KEY)]
    nodes = [lab.start(f"--checkpoint-dir={folder}", *flags) for folder in "ab"]
    assert keys_of(nodes) == {None}
    finish(lab, nodes)


@pytest.mark.slow
@pytest.mark.parametrize("ends_by", ["a second node", "silence"])
def test_a_stranger_who_claims_the_job_makes_no_host_exit(lab, ends_by):
    endpoint = f"127.0.0.1:{free_port()}"
    flags = ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--rdzv-id=job", CONF, "--nnodes=1:2"]
    flags += ["--checkpoint-dir=stored", lab.script(TELLS_KEY)]
    stranger = lab.spawn(sys.executable, "-c", CLAIMS_THE_JOB, endpoint)
    stranger.wait_said("ready")
    nodes = [lab.start(*flags)]
    nodes[0].wait_said("a caller says that job job runs on other nodes")
    assert not nodes[0].told("key")
    if ends_by == "silence":
        stranger.signal(signal.SIGKILL)
    else:
        nodes.append(lab.start(*flags))
    assert None not in keys_of(nodes, len(nodes))
    finish(lab, nodes)


@pytest.mark.slow
def test_a_first_node_whose_folder_comes_back_starts_over_with_its_secret(lab):
    (lab.folder / "stored").symlink_to("stored")  # Like a failed mount, a loop is an error that may pass.
    flags = [*embedded_flags(), CONF, "--nnodes=2", "--checkpoint-dir=stored", lab.script(TELLS_KEY)]
    first = lab.start(*flags)
    first.wait_said("(?s)no secret can be kept in.*1 of 2 nodes")
    (lab.folder / "stored").unlink()
    first.wait_said("(?s)folder works again.*1 of 2 nodes")
    nodes = [first, lab.start(*flags)]
    assert None not in keys_of(nodes)
    finish(lab, nodes)


@pytest.mark.slow
def test_a_job_that_still_forms_keeps_a_secret_that_two_nodes_share(lab, rendezvous):
    flags = [*rendezvous, CONF, "--nnodes=3", lab.script(TELLS_KEY)]
    nodes = [lab.start("--checkpoint-dir=stored", *flags) for _ in range(2)]
    for node in nodes:
        node.wait_said("2 of 3 nodes")
    assert is_refused(lab, *flags)
    nodes.append(lab.start("--checkpoint-dir=stored", *flags))
    assert None not in keys_of(nodes, 3)
    finish(lab, nodes)


@pytest.mark.slow
def test_the_first_node_of_a_later_run_keeps_the_secret_of_the_folders_checkpoints(lab, rendezvous):
    saves = lab.script(f"{STATES}\ncheckpoint.save(7, state(7))", "saves.py")
    flags = [*embedded_flags(), "--nnodes=2", "--checkpoint-dir=stored", saves]
    assert [node.wait() for node in [lab.start(*flags), lab.start(*flags)]] == [0, 0]
    flags = [*rendezvous, CONF, "--nnodes=2", lab.script(f"{STATES}\nresume()\n{TELLS_KEY}")]
    first = lab.start("--checkpoint-dir=stored", *flags)
    first.wait_said("1 of 2 nodes")
    assert is_refused(lab, *flags)
    nodes = [first, lab.start("--checkpoint-dir=stored", *flags)]
    assert None not in keys_of(nodes) and first.told("up")[0]["step"] == 7
    finish(lab, nodes)


@pytest.mark.slow
def test_a_node_that_gave_its_secret_up_takes_it_back_for_a_job_that_keeps_it(lab):
    flags = [f"--master-port={free_port()}", CONF, "--nnodes=3", lab.script(TELLS_KEY)]

    def start(rank):
        return lab.start(f"--node-rank={rank}", "--checkpoint-dir=stored", *flags)

    # An open coordinator has the port at first. The node is stopped before it can join that one.
    impostor = lab.spawn(sys.executable, "-c", GREETS_ONCE, flags[0].partition("=")[2])
    impostor.wait_said("ready")
    nodes = [start(2)]
    nodes[0].wait_said("does without the secret")
    assert impostor.wait() == 0
    nodes[0].signal(signal.SIGSTOP)
    note_use(lab.folder / "stored/.elaunch")  # So the others leave no signs.
    nodes += [start(0), start(1)]
    nodes[1].wait_said("2 of 3 nodes")
    nodes[0].signal(signal.SIGCONT)
    assert None not in keys_of(nodes, 3) and "tries its secret again" in nodes[0].stderr
    finish(lab, nodes)


@pytest.mark.parametrize(
    ("kind", "is_home", "cache", "is_final"),
    [(NFS, False, "", True), (NFS, True, "", True), (NFS, True, "/own", False), (EXT4, False, "", False)],
    ids=["folder on NFS", "home on NFS", "a cache on NFS that may be one node's", "local disk"],
)
def test_a_secret_on_shared_storage_is_final_from_the_start(
    tmp_path, monkeypatch, kind, is_home, cache, is_final
):
    monkeypatch.setattr(linux, "file_system_type", lambda _: kind)
    monkeypatch.setenv("XDG_CACHE_HOME", cache)
    found = found_secret._find_in(str(tmp_path), is_home)
    assert found.secret and found.is_final == is_final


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
        env["SLURMD_NODENAME"] = f"node{task}"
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
    # A home that two machines have shared keeps its secret from the start of every later job.
    assert was_used(lab.folder / "a/elaunch/secrets") == (homes == "aa")
    assert not (lab.folder / "checkpoints").exists()
