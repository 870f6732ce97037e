"""Jobs on an S3 server that is killed and paused, and on a mounted bucket."""

import json
import os
import signal
import subprocess

import pytest

from tests.checkpoints.rig import (
    ON_REQUEST,
    SECRET,
    ask_for_save,
    kill_worker,
    next_start,
    save,
    start_node,
    start_nodes,
    wait_safe,
)
from tests.support import s3 as s3_support
from tests.support.s3 import Proxy, S3Server
from tests.support.waiting import wait_until

LARGE = """
    import numpy as np
    from elaunch import checkpoint
    if saved := checkpoint.latest():
        tell("loaded", total=int(saved.load().sum()))
    else:
        checkpoint.save(1, None if RANK else np.ones(3 * 2**20))
"""


def test_a_job_outlasts_its_server_and_a_new_one_waits_for_it(lab, ctl, tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("own-s3")) as server:
        url = f"s3://{server.new_bucket()}/run"
        lab.env |= server.variables()
        flags = [f"--checkpoint-dir={url}", "--checkpoint-every=0", "--max-restarts=1", "--log-dir=logs"]
        agent = start_node(lab, "--nproc-per-node=2", *flags, lab.script(ON_REQUEST))
        agent.wait_told("up", 2)
        save(lab, agent, 1, place="storage")

        server.process.send_signal(signal.SIGSTOP)
        save(lab, agent, 2)
        assert next_start(agent, lambda: kill_worker(agent)) == 2
        server.kill()
        save(lab, agent, 3)
        agent.wait_said("is not in storage: cannot .* s3://.* keeps trying")
        lab.touch("done")
        server.start()
        assert agent.wait() == 0

        server.kill()
        again = lab.start(*flags, "script.py")
        again.wait_said("Waiting for that")
        server.start()
        assert again.wait() == 0 and again.told("up", step=3)
        listed = json.loads(ctl("checkpoints", url, "--verify", "--json").stdout)["checkpoints"]
        assert [each["state"] for each in listed if each["step"] == 3] == ["verified"]
    written = [path.read_bytes() for path in lab.folder.rglob("*") if path.is_file()]
    assert not any(word.encode() in text for text in written for word in (s3_support.KEY, s3_support.SECRET))


@pytest.mark.slow
def test_a_new_job_of_another_size_resumes_from_the_bucket(lab, etcd, s3):
    lab.env |= s3.variables()
    flags = [f"--checkpoint-dir=s3://{s3.new_bucket()}", lab.script(ON_REQUEST)]
    nodes, _ = start_nodes(lab, etcd, 2, *flags)
    save(lab, nodes[0], 1, 2)
    lab.touch("done")
    assert [node.wait() for node in nodes] == [0, 0]
    assert len(lab.run("--nproc-per-node=3", *flags, env=SECRET).told("up", step=2)) == 3


@pytest.mark.slow
def test_a_node_downloads_a_state_once_for_all_its_ranks(lab, s3):
    with Proxy(s3) as proxy:
        lab.env |= s3.variables(proxy.url)
        flags = ["--nproc-per-node=3", f"--checkpoint-dir=s3://{s3.new_bucket()}", lab.script(LARGE)]
        lab.run(*flags)
        assert len(lab.run(*flags).told("loaded", total=3 * 2**20)) == 3
        assert 24 * 2**20 < proxy.bytes_read < 25 * 2**20


@pytest.mark.slow
def test_the_parts_that_a_killed_node_has_uploaded_go_with_its_step(lab, s3):
    def uploads():
        keys = [key.replace(".pending", ".safetensors") for key in s3.keys(name) if key.endswith(".pending")]
        listings = (s3.client.list_multipart_uploads(Bucket=name, Prefix=key) for key in {*keys, *seen})
        return [upload["Key"] for each in listings for upload in each.get("Uploads", ())]

    name, seen = s3.new_bucket(), []
    with Proxy(s3) as proxy:
        proxy.refuse = lambda _, path: (503, "SlowDown") if "partNumber=2" in path else None
        flags = [f"--checkpoint-dir=s3://{name}", lab.script(LARGE)]
        killed = lab.start(*flags, env=s3.variables(proxy.url))
        seen = wait_until(uploads, "an upload")
        killed.signal_node(signal.SIGKILL)
        killed.wait()
    assert uploads()
    lab.run(*flags, env=s3.variables())
    assert not uploads() and not [key for key in s3.keys(name) if key.endswith(".pending")]


@pytest.mark.optin  # It needs root, /dev/fuse, and rclone and fusermount3 on PATH.
def test_a_mounted_bucket_that_cannot_append_or_overwrite(lab, s3):
    mount, name = lab.folder / "stored", s3.new_bucket()
    mount.mkdir()
    remote = f":s3,provider=Minio,env_auth,endpoint='{s3.url}':{name}"
    command = ["rclone", "mount", "--config=", "--disable=Move,DirMove,Copy", remote, mount]
    with subprocess.Popen(command, env=os.environ | s3.variables()) as rclone:
        try:
            wait_until(mount.is_mount, "the mount")
            flags = ["--nproc-per-node=2", "--checkpoint-dir=stored/run", "--checkpoint-every=0"]
            agent = start_node(lab, *flags, lab.script(ON_REQUEST))
            agent.wait_told("up", 2)
            save(lab, agent, 1, 2, 3, 4, place="storage")
            ask_for_save(lab, agent, 5)
            wait_safe(agent, 5)
            lab.touch("done")
            assert agent.wait() == 0 and lab.run(*flags, "script.py").told("up", step=5)
        finally:
            rclone.terminate()
    assert sorted({key[9:18] for key in s3.keys(name) if "step-" in key}) == [
        f"{step:09}" for step in (3, 4, 5)
    ]
    assert "is not in storage" not in agent.stderr


@pytest.mark.slow
def test_a_share_is_read_from_the_bucket_if_memory_runs_short_while_it_is_loaded(lab, s3):
    lab.env |= s3.variables()
    flags = ["--warm=off", f"--checkpoint-dir=s3://{s3.new_bucket()}/run", lab.script(LARGE)]
    lab.run(*flags)
    (site := lab.folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        """import itertools, sys
if "holder.main()" in " ".join(sys.orig_argv):
    from elaunch.agent.checkpoints import buffers
    amounts = itertools.cycle([2**40, 0])  # There is enough to begin each load, and none once it has begun.
    buffers.spare_bytes = lambda: print("asked for memory", file=sys.stderr) or next(amounts)
"""
    )
    agent = lab.run(*flags, env={"PYTHONPATH": str(site)})
    assert agent.told("loaded", total=3 * 2**20) and agent.stderr.count("asked for memory") > 1
