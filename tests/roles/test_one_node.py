import json
import os
import re
import signal
import sys
import urllib.request

import pytest

from tests.support.fake_gpus import FakeGpus
from tests.support.roles import actors, job_file
from tests.support.waiting import free_port, wait_until

# The learner ends at "done", and the others run until they are stopped.
SERVE = "tell('up', env=dict(os.environ)); wait_for('done' if ROLE == 'learner' else 'never')"


def kill(line):
    os.kill(line["pid"], signal.SIGKILL)


def test_each_role_is_a_world_and_fails_alone(lab):
    body = """
        from elaunch import roles, store
        store.connect().add("starts", 1)
        tell("up", port=os.environ["MASTER_PORT"], name=roles.worker_name(), local=os.environ["LOCAL_RANK"])
        wait_for("done" if ROLE == "learner" else "never")
        tell("end", starts=store.connect().add("starts", 0))
        """
    learner = {"nproc_per_node": 2, "max_restarts": 1, "warm": "off"}
    job = lab.start(job_file(lab, body, learner=learner, actor=actors(nproc_per_node=3)))
    first = {line["name"]: line for line in job.wait_told("up", 5)}
    assert {name: (line["rank"], line["local"], line["world"]) for name, line in first.items()} == {
        f"{role}:{rank}": (rank, str(rank), world)
        for role, world in [("learner", 2), ("actor", 3)]
        for rank in range(world)
    }
    assert len({line["port"] for line in first.values()}) == 2

    kill(first["actor:2"])
    assert [line["name"] for line in job.wait_told("up", round=1)] == ["actor:2"]
    kill(first["learner:1"])
    job.wait_told("up", 2, role="learner", round=1)
    lab.touch("done")
    assert job.wait() == 0
    assert len(job.told("up")) == 8 and [line["starts"] for line in job.told("end")] == [2, 2]
    assert "[actor:2] TOLD" in job.stdout and "[learner:1] TOLD" in job.stdout
    assert (
        "actor:2: round 0 ended: rank 2 on" in job.stderr
        and "4 of 5 restarts of role actor left" in job.stderr
    )


def test_workers_share_their_roles_budget_and_the_verdict_names_role_and_rank(lab):
    body = """
        tell("up")
        if ROLE == "actor" and (RANK, ROUND) == (0, 0):
            sys.exit(3)
        if ROLE == "actor" and RANK == 1:
            wait_for("now")
            raise ValueError("a bad episode")
        wait_for("never")
        """
    flag = job_file(lab, body, learner={}, actor=actors(max_restarts=1, service=False))
    job = lab.start(flag, "--log-dir=logs", "--rdzv-id=rl", "--on-event=cat >>events")
    job.wait_told("up", role="actor", round=1)
    lab.touch("now")
    assert job.wait() == 1
    assert job.stderr.count("job rl failed") == 1
    assert "job rl failed with status 1: role actor: 1 of 1 restarts are spent" in job.stderr
    assert re.search(r"root cause: rank 1 of role actor on .* ValueError: a bad episode", job.stderr)
    assert not job.told("up", rank=1, round=1)
    (result,) = lab.folder.glob("logs/*/result.json")
    cause = json.loads(result.read_text())["root_cause"]
    assert (cause["role"], cause["rank"]) == ("actor", 1)
    events = [json.loads(line) for line in (lab.folder / "events").read_text().splitlines()]
    assert {(event["job_id"], event["role"]) for event in events} == {("rl", "actor")}
    assert events[0]["unit"] == "actor:0" and [event["event"] for event in events].count("verdict") == 1


@pytest.mark.slow
def test_a_worker_in_a_crash_loop_backs_off(lab):
    body = "tell('up'); sys.exit(1) if ROLE == 'actor' and ROUND < 6 else wait_for('done')"
    job = lab.start(job_file(lab, body, learner={}, actor=actors(nproc_per_node=1, max_restarts=9)))
    times = [line["at"] for line in job.wait_told("up", 7, role="actor")]
    assert times[5] - times[4] >= 1 and times[6] - times[5] >= 2
    lab.touch("done")
    assert job.wait() == 0


@pytest.mark.slow
def test_restart_job_starts_every_role_anew_and_warm_with_empty_stores(lab):
    body = """
        from elaunch import roles, store
        tell("up", starts=roles.job_store().add(UNIT, 1), own=store.connect().add(UNIT, 1))
        if ROLE == "learner":
            wait_for(f"fail{ROUND}")
            os.kill(os.getpid(), signal.SIGKILL) if ROUND == 0 else sys.exit(7)
        while ROLE != "once":
            roles.job_store().add(UNIT, 1)
            time.sleep(0.02)
        """
    learner, actor = {"restart": "job", "max_restarts": 1}, actors(warm="auto", max_restarts=0)
    job = lab.start(job_file(lab, body, learner=learner, once={}, server={"service": True}, actor=actor))
    lasting = ("learner", "server", "actor:0", "actor:1")
    for round in (0, 1):
        assert [(line["starts"], line["own"]) for line in job.wait_told("up", 5, round=round)] == [(1, 1)] * 5
        for unit in lasting:
            job.wait_said(f"{unit}: round 1 started.*, warm" if round else f"{unit}: warm starts are ready")
        lab.touch(f"fail{round}")
    assert job.wait() == 7 and len(job.told("up")) == 10
    assert "restarting every role (0 of 1 restarts" in job.stderr and "rank 0 of role learner" in job.stderr


@pytest.mark.slow
def test_a_service_that_fails_because_the_learner_has_ended_does_not_fail_the_job(lab):
    body = "sys.exit(1) if ROLE == 'actor' else wait_for('done')"
    job = lab.start(job_file(lab, body, learner={}, actor={"service": True}), "--log-dir=logs")
    wait_until(lambda: list(lab.folder.glob("logs/*/roles/*actor*/result.json")))
    lab.touch("done")
    assert job.wait() == 0


@pytest.mark.slow
def test_a_service_that_has_spent_its_budget_fails_the_job(lab):
    body = "sys.exit(4) if ROLE == 'actor' else wait_for('never')"
    job = lab.run(job_file(lab, body, learner={}, actor={"service": True}), status=4)
    assert "rank 0 of role actor" in job.stderr


@pytest.mark.slow
def test_a_noisy_service_does_not_hide_a_hung_learner(lab):
    body = """
        while ROLE == "actor":
            print("busy"); time.sleep(0.05)
        time.sleep(1000)
        """
    job = lab.run(
        job_file(lab, body, learner={"hang_timeout": 1}, actor=actors(nproc_per_node=1)), status=124
    )
    assert "root cause: rank 0 of role learner" in job.stderr


@pytest.mark.slow
def test_init_process_group_works_inside_each_role(lab):
    body = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor(10 if ROLE == "a" else 1))
        tell("sum", total=int(total))
        dist.barrier()
        dist.destroy_process_group()
        """
    job = lab.run(job_file(lab, body, a={"nproc_per_node": 2}, b=actors(service=False)))
    assert (
        sorted((line["role"], line["total"]) for line in job.told("sum")) == [("a", 20)] * 2 + [("b", 2)] * 2
    )


def test_an_address_is_published_until_its_worker_restarts(lab):
    body = """
        from elaunch import roles
        if ROLE == "reward":
            tell("up")
            wait_for(f"publish{ROUND}")
            roles.publish("reward", 4000 + ROUND)
            wait_for("never")
        tell("found", address=roles.wait_for_address("reward"))
        wait_for("again")
        try:
            roles.wait_for_address("reward", timeout=0.05)
        except TimeoutError as error:
            tell("void", error=str(error))
        tell("found", address=roles.wait_for_address("reward"))
        """
    lab.touch("publish0")
    job = lab.start(job_file(lab, body, learner={}, reward=actors(nproc_per_node=1)))
    job.wait_told("found")
    kill(job.told("up")[0])
    job.wait_told("up", round=1)
    lab.touch("again")
    assert "nobody has published 'reward'" in job.wait_told("void")[0]["error"]
    lab.touch("publish1")
    assert job.wait() == 0
    assert [line["address"] for line in job.told("found")] == ["127.0.0.1:4000", "127.0.0.1:4001"]


@pytest.mark.slow
def test_the_jobs_store_needs_its_key_and_refuses_what_is_too_large(lab):
    body = """
        from elaunch import roles, store
        def refusal(call):
            try:
                call()
            except Exception as error:
                return str(error)
        host, port = os.environ["ELAUNCH_JOB_STORE"].split(":")
        shared = roles.job_store()
        tell(
            "refused",
            stranger=refusal(lambda: store.TCPStore(host, int(port), key=b"other", timeout=1).get("x")),
            large=refusal(lambda: shared.set("x", bytes(2**20))),
            full=refusal(lambda: [shared.set(str(key), bytes(10**6)) for key in range(9)]),
            after=shared.add("n", 2),
        )
        """
    (line,) = lab.run(job_file(lab, body, only={})).told("refused")
    assert (
        "secret" in line["stranger"]
        and "1 MiB" in line["large"]
        and "full" in line["full"]
        and line["after"] == 2
    )


def test_rpc_spans_roles_and_finds_a_worker_again(lab):
    body = """
        from elaunch import roles, rpc
        rpc.init_rpc()
        if ROLE == "actor":
            wait_for("never")
        pids = [rpc.rpc_sync(rpc.wait_for_worker(f"actor:{rank}"), os.getpid) for rank in (0, 1)]
        ids = {info.name: info.id for info in rpc.get_worker_infos()}
        began = time.monotonic()
        try:
            rpc.rpc_sync("actor:1", signal.raise_signal, (signal.SIGKILL,))
        except rpc.WorkerLost:
            took_s = time.monotonic() - began
        info = rpc.wait_for_worker("actor:1")
        again = [rpc.rpc_sync(f"actor:{rank}", os.getpid) for rank in (0, 1)]
        try:
            rpc.rpc_sync("actor:7", os.getpid)
        except rpc.WorkerLost:
            cards = [key for key in roles.job_store().list_keys() if "/card/" in key]
            tell("calls", cards=cards, same=[a == b for a, b in zip(pids, again)], took_s=took_s, ids=ids, id=info.id)
        rpc.shutdown()
        """
    (line,) = lab.run(job_file(lab, body, learner={}, actor=actors())).told("calls")
    assert len(line["cards"]) == 3 and line["same"] == [True, False] and line["took_s"] < 5
    assert sorted(line["ids"]) == ["actor:0", "actor:1", "learner:0"] and line["id"] == line["ids"]["actor:1"]


@pytest.mark.slow
def test_a_role_may_be_any_program_with_its_own_python_variables_and_address(lab):
    (lab.folder / "python3").symlink_to(sys.executable)
    server = {
        "script": "sh -c 'echo $0 $COLOUR >served; sleep 100' ${server.port}",
        "no_python": True,
        "service": True,
    }
    learner = {"python": "./python3", "env": {"URL": "http://${server.address}/", "COLOUR": "red"}}
    body = "wait_for('served'); tell('up', python=sys.executable, env=dict(os.environ))"
    job = lab.run(job_file(lab, body, 'env = { COLOUR = "blue" }', learner=learner, server=server))
    (line,), (port, colour) = job.told("up"), (lab.folder / "served").read_text().split()
    assert (line["env"]["URL"], line["env"]["COLOUR"], colour) == (f"http://127.0.0.1:{port}/", "red", "blue")
    assert os.path.dirname(os.path.abspath(lab.folder / line["python"])) == str(lab.folder)


@pytest.mark.slow
def test_replica_groups_are_worlds_that_restart_alone(lab):
    body = (
        "tell('up', group=os.environ['REPLICA_GROUP_ID'], port=os.environ['MASTER_PORT']); wait_for('done')"
    )
    job = lab.start(
        job_file(lab, body, train={"replicas": 2, "nproc_per_node": 2, "max_restarts": 1, "warm": "off"})
    )
    first = job.wait_told("up", 4, world=2)
    assert len({(line["group"], line["port"]) for line in first}) == 2
    kill(job.told("up", group="1")[0])
    assert [line["unit"] for line in job.wait_told("up", 2, round=1)] == ["train:1", "train:1"]
    lab.touch("done")
    assert job.wait() == 0 and len(job.told("up")) == 6 and "[train:1:0] " in job.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("learner", "actor", "seen"),
    [
        pytest.param({}, {}, {"learner": "0", "actor": "1,2"}, id="default"),
        pytest.param({"gpus": 2}, {}, {"learner": "0,1", "actor": ""}, id="counted"),
        pytest.param(
            {"gpus": 3, "share_gpus": True},
            {"gpus": [2], "share_gpus": True},
            {"learner": "0,1,2", "actor": "2"},
            id="shared",
        ),
    ],
)
def test_roles_get_gpus_of_their_own(lab, learner, actor, seen):
    job = FakeGpus(lab).start(job_file(lab, SERVE, learner=learner, actor=actors(**actor)))
    assert {line["role"]: line["env"]["CUDA_VISIBLE_DEVICES"] for line in job.wait_told("up", 3)} == seen
    lab.touch("done")
    assert job.wait() == 0


@pytest.mark.slow
def test_a_worker_that_is_to_have_a_gpu_is_not_added_where_none_is_left(lab, ctl):
    job = FakeGpus(lab).start(job_file(lab, SERVE, learner={}, actor=actors()))
    job.wait_told("up", 3)
    assert "1 must wait for a node with room" in ctl("scale", "actor", "3").stdout
    lab.touch("done")
    assert job.wait() == 0 and len(job.told("up")) == 3


def test_roles_that_need_the_same_gpu_are_refused(lab):
    job = FakeGpus(lab).start(job_file(lab, learner={"gpus": 3, "share_gpus": True}, actor={"gpus": [1]}))
    assert job.wait() == 2 and not job.told("up")
    assert job.stderr.count("\n") == 1 and "no room for learner, which needs 3 GPUs" in job.stderr


@pytest.mark.slow("SIGINT")
@pytest.mark.parametrize(
    "signum", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda signum: signum.name
)
def test_a_signal_ends_every_role(lab, signum):
    body = """
        from elaunch import roles
        from elaunch.worker import should_stop
        should_stop()
        tell("up")
        while not should_stop():
            time.sleep(0.01)
        tell("saved", count=roles.job_store().add("saves", 1))
        """
    job = lab.start(job_file(lab, body, learner={}, actor=actors(nproc_per_node=1)))
    job.wait_told("up", 2)
    job.signal(signum)
    assert job.wait() == (-signum if signum == signal.SIGKILL else 128 + signum)
    lab.wait_empty()
    assert len(job.told("up")) == 2
    assert sorted(line["count"] for line in job.told("saved")) == ([1, 2] if signum == signal.SIGTERM else [])


@pytest.mark.slow
def test_the_time_limit_ends_every_role(lab):
    job = lab.run(job_file(lab, a={}, b=actors()), "--time-limit=4", "--shutdown-timeout=1", status=75)
    assert "--time-limit" in job.stderr


@pytest.mark.slow
def test_a_killed_agent_of_a_unit_is_replaced_and_charged(lab):
    job = lab.start(job_file(lab, SERVE, learner={}, actor=actors(nproc_per_node=1)))
    job.wait_told("up", 2)
    next(process for process in job.tree() if "actor:0" in process.cmdline()).kill()
    assert job.wait_told("up", round=1)[0]["restarts"] == 1
    lab.touch("done")
    assert job.wait() == 0 and "lost its agent, which was killed by SIGKILL" in job.stderr


def test_a_missing_script_ends_the_job_with_one_message(lab):
    job = lab.run(job_file(lab, learner={}, actor=actors(script="nothing.py")), status=2)
    assert (
        job.stderr.count("role actor: there is no script nothing.py") == 1 and "Traceback" not in job.stderr
    )


@pytest.mark.slow
def test_elaunchctl_shows_restarts_and_scales_roles(lab, ctl):
    job = lab.start(job_file(lab, SERVE, learner={}, actor=actors()), "--rdzv-id=rl")
    job.wait_told("up", 3)
    status = ctl.status()
    assert [(role["name"], len(role["units"])) for role in status["roles"]] == [("learner", 1), ("actor", 2)]
    assert [(each["role"], each["rank"]) for each in status["workers"]] == [
        ("learner", 0),
        ("actor", 0),
        ("actor", 1),
    ]
    assert re.search(r"actor \(service\) +worker +2 running +5 of 5", ctl("status").stdout)
    assert [
        (each["job_id"], each["world_size"]) for each in json.loads(ctl("jobs", "--json").stdout)["jobs"]
    ] == [("rl", 3)]
    assert '"unit": "actor:1"' in ctl("logs", "--role=actor", "--rank=1").stdout
    assert "wait_for" in ctl("stacks", "--role=actor:1").stdout
    assert "Give --role one of learner, actor" in ctl("logs", status=2).stderr

    ctl("restart", "--role=learner", "--", "--more")
    assert [line["role"] for line in job.wait_told("up", round=1)] == ["learner"]
    ctl("scale", "actor", "3")
    assert job.wait_told("up", unit="actor:2")[0]["world"] == 3
    ctl("scale", "actor", "1")
    ctl.status(until=lambda status: len(status["roles"][1]["units"]) == 1)
    assert "restart together" in ctl("scale", "learner", "2", status=1).stderr
    assert "no role 'critic'" in ctl("scale", "critic", "2", status=2).stderr
    assert len(job.told("up")) == 5

    ctl("pause")
    ctl.status(until=lambda status: status["standby"])
    ctl("resume")
    job.wait_told("up", 7)
    ctl("restart")
    job.wait_told("up", 9)
    assert [role["restarts"] for role in ctl.status()["roles"]] == [0, 0]
    ctl("stop")
    assert job.wait() == 143


@pytest.mark.slow
def test_new_arguments_outlast_a_roles_agents(lab, ctl):
    job = lab.start(
        job_file(lab, "tell('up', args=sys.argv[1:]); wait_for('done')", a={"script": "script.py --old"})
    )
    commands = [
        (("restart", "--role=a", "--", "--lr", "2"), ["--old", "--lr", "2"]),
        (("restart",), ["--old", "--lr", "2"]),
        (("restart", "--role=a", "--", "--more"), ["--old", "--lr", "2", "--more"]),
        (("restart",), ["--old", "--lr", "2", "--more"]),
        (("restart", "--role=a", "--replace", "--", "--new"), ["--new"]),
        (("restart",), ["--new"]),
    ]
    job.wait_told("up")
    for count, (command, args) in enumerate(commands, 2):
        ctl(*command)
        assert job.wait_told("up", count)[-1]["args"] == args
    lab.touch("done")
    assert job.wait() == 0


@pytest.mark.slow
def test_a_held_role_is_resumed_while_the_others_run(lab, ctl):
    body = "tell('up'); sys.exit(1) if (ROLE, ROUND) == ('learner', 0) else wait_for('done')"
    job = lab.start(job_file(lab, body, learner={"hold_on_failure": 60}, actor=actors(nproc_per_node=1)))
    job.wait_said("would fail")
    assert "give --role" in ctl("resume", status=1).stderr
    ctl("resume", "--role=learner")
    job.wait_told("up", role="learner", round=1)
    lab.touch("done")
    assert job.wait() == 0 and len(job.told("up", role="actor")) <= 1


@pytest.mark.slow
def test_metrics_and_the_report_carry_the_role(lab, ctl):
    body = f"from elaunch.metrics import put_metric; put_metric('loss', 2.5); {SERVE}"
    port = free_port()
    flag = job_file(lab, body, learner={}, actor=actors())
    job = lab.start(flag, f"--metrics-port={port}", "--log-dir=logs", "--rdzv-id=rl")
    job.wait_told("up", 3)
    kill(job.told("up", unit="actor:1")[0])
    job.wait_told("up", round=1)

    def scrape():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=10) as reply:
            text = reply.read().decode()
        return 'name="loss",rank="1",role="actor",unit="actor:1"} 2.5' in text and text

    text = wait_until(scrape)
    assert 'elaunch_role_restarts_total{role="actor"} 1.0' in text
    assert 'elaunch_restarts_total{role="learner",unit="learner"} 0.0' in text
    assert text.count("# TYPE elaunch_round ") == 1
    lab.touch("done")
    assert job.wait() == 0

    report = json.loads(ctl("report", "logs", "--json", "--html=page.html").stdout)
    assert report["state"] == "succeeded"
    assert [(unit["role"], unit["unit"], len(unit["rounds"])) for unit in report["units"]] == [
        ("actor", "actor:0", 1),
        ("actor", "actor:1", 2),
        ("learner", "learner", 1),
    ]
    assert "<td>actor:1</td>" in (lab.folder / "page.html").read_text()
    assert re.search(r"actor:1:\n  round 0 ended .* rank 1 on .* SIGKILL", ctl("report", "logs").stdout)
    assert "Goodput" in ctl("report", "logs", "--run=rl.learner").stdout
