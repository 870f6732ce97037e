"""A job without --job and a job file with one role are alike, as far as scripts and operators can tell."""

import json
import os
import re
import signal
import urllib.request

import pytest

from tests.support.agents import embedded_flags
from tests.support.fake_gpus import FakeGpus
from tests.support.waiting import free_port, wait_until

FAST = "--rdzv-conf=lease_ttl=2,quiet_window=0.3"
KINDS = ["plain", "file"]
# These differ from one run to the next.
VARYING = r"MASTER_PORT|TORCHELASTIC_ERROR_FILE|ELAUNCH_(?!ROUND$|LOCAL_ADDR).*"


def command(lab, kind, body, *flags):
    script = lab.script(body)
    (lab.folder / "job.toml").write_text(f"[roles.train]\nscript = '{script}'\n")
    return [*flags, "--rdzv-id=job", *(["--job=job.toml"] if kind == "file" else ["--role=train", script])]


@pytest.mark.slow("file")
@pytest.mark.parametrize("kind", KINDS)
def test_the_jobs_store_outlasts_a_restart_and_an_address_does_not(lab, kind):
    body = """
        from elaunch import roles
        starts = roles.job_store().add("starts", 1)
        try:
            before = roles.wait_for_address("server", timeout=0.01)
        except TimeoutError:
            before = None
        roles.publish("server", 4000 + ROUND)
        tell("up", starts=starts, before=before, after=roles.wait_for_address("server"), name=roles.worker_name())
        sys.exit(ROUND == 0)
        """
    job = lab.run(*command(lab, kind, body, "--max-restarts=1", "--warm=off"))
    assert [(line["starts"], line["before"], line["after"], line["name"]) for line in job.told("up")] == [
        (1, None, "127.0.0.1:4000", "train:0"),
        (2, None, "127.0.0.1:4001", "train:0"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_jobs_store_outlasts_every_node_that_it_began_on(lab, etcd, kind):
    body = """
        from elaunch import roles
        if os.environ["NODE"] == "0":
            roles.job_store().set("from the first", "a value")
        if os.environ["NODE"] == "2" and WORLD == 1:
            tell("found", value=roles.job_store().get("from the first").decode())
        tell("up")
        wait_for("done")
        """
    flags = ["--nnodes=1:2", FAST, "--warm=off", "--rdzv-backend=etcd", f"--rdzv-endpoint={etcd.endpoint}"]
    words = [word.replace("id=job", f"id={lab.mark}") for word in command(lab, kind, body, *flags)]
    nodes = [lab.start(*words, env={"NODE": "0", "ELAUNCH_TOKEN": lab.mark})]
    nodes[0].wait_told("up")
    for number in (1, 2):
        nodes.append(lab.start(*words, env={"NODE": str(number), "ELAUNCH_TOKEN": lab.mark}))
        nodes[-1].wait_told("up", world=2)
        nodes[-2].signal(signal.SIGTERM)
        assert nodes[-2].wait() == 143
    assert nodes[2].wait_told("found")[0]["value"] == "a value"
    lab.touch("done")
    assert nodes[2].wait() == 0


@pytest.mark.slow
def test_a_plain_jobs_store_outlasts_the_host_of_its_coordinator_without_a_secret(lab):
    body = """
        from elaunch import roles
        tell("up", count=roles.job_store().add("starts", 1))
        wait_for("done")
        """
    flags = ["--nnodes=2:3", "--rdzv-conf=lease_ttl=2,quiet_window=20", *embedded_flags(), lab.script(body)]
    nodes = [lab.start(*flags)]
    nodes[0].wait_said("joined")
    nodes += [lab.start(*flags) for _ in range(2)]
    assert sorted(node.wait_told("up", world=3)[0]["count"] for node in nodes) == [1, 2, 3]
    nodes[1].wait_said("warm starts are ready")
    nodes.pop(0).signal_node(signal.SIGKILL)
    assert sorted(node.wait_told("up", world=2)[0]["count"] for node in nodes) == [4, 5]
    lab.touch("done")
    assert [node.wait() for node in nodes] == [0, 0]


@pytest.mark.slow
def test_workers_can_write_while_they_stop_for_a_node_that_leaves(lab, rendezvous):
    body = """
        from elaunch import roles
        from elaunch.worker import should_stop
        should_stop()
        tell("up", count=roles.job_store().add("count", 1))
        while not should_stop():
            time.sleep(0.01)
        time.sleep(RANK == 0)  # The other node's worker has ended by then.
        tell("stopped", count=roles.job_store(timeout=10).add("count", 1))
        """
    script, secret = lab.script(body), {"ELAUNCH_TOKEN": lab.mark}
    nodes = [
        lab.start("--nnodes=2", *rendezvous, f"--node-rank={rank}", script, env=secret) for rank in range(2)
    ]
    wait_until(lambda: all(node.told("up") for node in nodes), lambda: nodes)
    nodes[1].signal(signal.SIGTERM)
    assert (
        sorted(node.wait_told("stopped")[0]["count"] for node in nodes) == [3, 4] and nodes[1].wait() == 143
    )


@pytest.mark.slow
def test_variables_rpc_status_metrics_and_events_are_alike(lab, ctl):
    body = """
        from elaunch import checkpoint, rpc
        rpc.init_rpc()
        other = rpc.rpc_sync(f"train:{1 - RANK}", os.getenv, ("RANK",))
        checkpoint.save(ROUND + 1, 0)
        tell("up", env=dict(os.environ), other=other)
        wait_for(f"fail{ROUND}") if RANK else wait_for("never")
        raise ValueError("a bad batch")
        """

    def observe(kind):
        port = free_port()
        flags = ["--nproc-per-node=2", "--max-restarts=1", "--warm=off", f"--metrics-port={port}"]
        job = gpus.start(*command(lab, kind, body, *flags, f"--on-event=cat >>{kind}.events"))
        job.wait_told("up", 2)
        lab.touch("fail0")
        lines = job.wait_told("up", 2, round=1)
        status = ctl.status(until=lambda status: (status["checkpoint"] or {}).get("safe_step") == 2)
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=10) as reply:
            series = set(re.findall(r"# TYPE (elaunch_(?!role_)\w+)", reply.read().decode()))
        stacks = ctl("stacks", "--role=train").stdout
        jobs = json.loads(ctl("jobs", "--json").stdout)["jobs"]
        lab.touch("fail1")
        exit_status = job.wait()
        for name in ("fail0", "fail1"):
            os.unlink(lab.folder / name)
        events = map(json.loads, (lab.folder / f"{kind}.events").read_text().splitlines())
        fields = ("job_id", "phase", "round", "world_size", "restarts", "restarts_left", "max_restarts")
        return {
            "env": {
                (line["rank"], *pair)
                for line in lines
                for pair in line["env"].items()
                if not re.fullmatch(VARYING, pair[0])
            },
            "rpc": [line["other"] for line in lines],
            "status": {name: status[name] for name in fields},
            "workers": [(each["role"], each["rank"], each["state"]) for each in status["workers"]],
            "failure": [status["last_failure"][name] for name in ("round", "rank", "summary")],
            "jobs": [(each["job_id"], each["phase"], each["world_size"]) for each in jobs],
            "stacks": "wait_for" in stacks,
            "series": series,
            "events": [
                (*(each[name] for name in ("event", "job_id", "role", "status")), each["root_cause"]["rank"])
                for each in events
            ],
            "exit": exit_status,
        }

    gpus = FakeGpus(lab)
    plain, file = map(observe, KINDS)
    for name in plain:
        assert file[name] == plain[name], name
    assert plain["status"]["restarts"] == 1 and plain["rpc"] == ["1", "0"] and len(plain["events"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("body", "flags", "status"),
    [
        pytest.param("", [], 0, id="success"),
        pytest.param("sys.exit(3)", [], 3, id="failure"),
        pytest.param("os.kill(os.getpid(), 9)", [], 137, id="killed"),
        pytest.param("sys.exit(9 + ROUND)", ["--max-restarts=3", "--fatal-exit-codes=9"], 9, id="fatal"),
        pytest.param("time.sleep(99)", ["--hang-timeout=1"], 124, id="hang"),
        pytest.param("time.sleep(99)", ["--time-limit=3", "--shutdown-timeout=1"], 75, id="time"),
    ],
)
def test_exit_statuses_are_alike(lab, kind, body, flags, status):
    lab.run(*command(lab, kind, body, *flags), status=status)
