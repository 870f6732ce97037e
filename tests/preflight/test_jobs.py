"""Preflight on real agents."""

import json
import re
import sys

import pytest

from elaunch import LaunchConfig, elastic_launch
from elaunch.rendezvous import RendezvousError
from tests.report.logs import summary_of
from tests.support.agents import ELAUNCH, UNTIL_DONE, embedded_flags
from tests.support.fake_gpus import FakeGpus

# A file with a node's name says what is wrong with it.
COMMAND = "--preflight-command=echo $WORLD_SIZE >> tests-of-$NODE; if [ -e $NODE ]; then . ./$NODE; fi"
BROKEN = r"printf 'first line\nlink \033[31mib0\033[0m is down\n'; exit 3"


def start(lab, flags, names, script=UNTIL_DONE):
    script = lab.script(script)
    return [lab.start(*flags, f"--node-name={name}", script, env={"NODE": name}) for name in names]


def sizes_tested(lab, name):
    return (lab.folder / f"tests-of-{name}").read_text().split()


def finish(lab, agents):
    lab.touch("done")
    assert [agent.wait() for agent in agents] == [0] * len(agents)


@pytest.mark.slow
def test_the_node_at_fault_sits_out_and_is_named_on_every_node_in_status_and_in_the_report(lab, rendezvous):
    (lab.folder / "c").write_text(BROKEN)
    flags = [
        "--nnodes=3:4",
        *rendezvous,
        "--rdzv-conf=quiet_window=60,cool_down=600",
        "--log-dir=logs",
        COMMAND,
    ]
    a, b, c, d = agents = start(lab, flags, "abcd")
    for agent in (a, b, d):
        agent.wait_told("up", world=3)
    why = "node c failed preflight: the command exited with code 3: link ib0 is down"
    shown = lab.spawn(f"{ELAUNCH}ctl", "status", *rendezvous)
    status = lab.spawn(f"{ELAUNCH}ctl", "status", "--json", *rendezvous)
    assert (shown.wait(), status.wait()) == (0, 0) and why in shown.stdout
    assert [node["state"] for node in json.loads(status.stdout)["spares"]] == ["failed preflight"]
    finish(lab, agents)
    assert [agent.stderr.count(f"elaunch: {why}. It sits out.\n") for agent in agents] == [1] * 4
    assert "first line" in c.stderr and not c.told("up") and sizes_tested(lab, "c") == ["2", "2"]
    assert [notice["summary"] for notice in summary_of(lab.folder / "logs")["notices"]] == [
        f"{why}. It sits out."
    ]


@pytest.mark.slow
def test_the_command_is_a_job_in_which_torch_and_groups_work_and_it_leaves_nothing_to_the_round(lab):
    test = """
        import numpy, torch, torch.distributed as dist
        from elaunch.collectives import Group
        from elaunch.store import connect
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor([RANK + 1]))
        with Group.from_env() as group:
            sums = [total.item(), group.all_reduce(numpy.array([RANK + 1])).item()]
        connect().set("from the test", b"")
        open(f"result{RANK}", "w").write(json.dumps([WORLD, os.environ["LOCAL_WORLD_SIZE"], *sums]))
        dist.barrier()
        dist.destroy_process_group()
    """
    lab.script(test, "test.py")
    command = f"--preflight-command=setsid sleep 600 & echo $! > pid$RANK; {sys.executable} test.py"
    worker = """
        from elaunch.store import connect
        assert not connect().check(["from the test"])
        assert not os.path.exists(f"/proc/{int(open(f'pid{RANK // 2}').read())}")
    """
    lab.env["ELAUNCH_TOKEN"] = "a secret of some length"
    finish(lab, start(lab, ["--nnodes=2", "--nproc-per-node=2", *embedded_flags(), command], "ab", worker))
    assert [json.loads((lab.folder / f"result{rank}").read_text()) for rank in (0, 1)] == [[2, "1", 3, 3]] * 2


def test_a_broken_node_that_the_job_needs_ends_the_wait_and_its_partner_does_not_wait_for_it(lab):
    (lab.folder / "a").write_text("[ $WORLD_SIZE = 1 ] || sleep 600")
    (lab.folder / "b").write_text(BROKEN)
    flags = ["--nnodes=2", *embedded_flags(), "--rdzv-conf=quiet_window=0.1", "--log-dir=logs", COMMAND]
    for agent in start(lab, flags, "ab"):
        assert agent.wait() == 75 and not agent.told("up")
        assert re.search("job job failed: node b failed preflight: .* is down. Too few nodes", agent.stderr)
    assert summary_of(lab.folder / "logs")["state"] == "failed"


@pytest.mark.slow
def test_a_slow_node_that_the_job_needs_runs_with_a_warning(lab):
    (lab.folder / "c").write_text("sleep 2")
    agents = start(lab, ["--nnodes=4", *embedded_flags(), COMMAND], "abcd")
    finish(lab, agents)
    for agent in agents:
        assert re.search(
            r"warning: node c was slow in preflight: its test with \w took \d\.\d s", agent.stderr
        )
        assert agent.told("up", world=4) and "sits out" not in agent.stderr


@pytest.mark.slow
def test_only_a_failure_that_names_no_rank_has_the_nodes_tested_again(lab):
    script = """
        tell("up")
        if RANK == 0 and ROUND < 2:
            raise [ValueError("bad batch"), RuntimeError("Connection closed by peer")][ROUND]
        wait_for("done")
    """
    agents = start(lab, ["--nnodes=2", "--max-restarts=2", *embedded_flags(), "--preflight"], "ab", script)
    for agent in agents:
        agent.wait_told("up", round=2)
    finish(lab, agents)
    for agent in agents:
        steps = re.findall(r"elaunch: (preflight with \w took .* MB/s|round \d started)", agent.stderr)
        assert [step[:7] for step in steps] == ["preflig", "round 0", "round 1", "preflig", "round 2"]


def test_a_bad_newcomer_costs_the_running_round_nothing(lab):
    (lab.folder / "b").write_text(BROKEN)
    flags = ["--nnodes=1:3", *embedded_flags(), "--rdzv-conf=quiet_window=0.1,cool_down=600", COMMAND]
    (a,) = start(lab, flags, "a")
    a.wait_told("up")
    (b,) = start(lab, flags, "b")
    a.wait_said("node b failed preflight")
    (c,) = start(lab, flags, "c")
    c.wait_told("up", round=1, world=2)
    finish(lab, [a, b, c])
    assert [sizes_tested(lab, name) for name in "abc"] == [["1"]] * 3


def test_a_command_that_hangs_is_ended(lab):
    flags = ["--preflight-command=sleep 600", "--health-check-timeout=0.2"]
    assert "the command did not end within 0.2 s" in lab.run(*flags, lab.script(""), status=75).stderr


def test_an_empty_command_is_refused(lab):
    assert "--preflight-command is empty" in lab.run("--preflight-command= ", lab.script(""), status=2).stderr


def test_elastic_launch_raises_with_the_reason():
    config = LaunchConfig(1, 1, 1, rdzv_backend="c10d", preflight_command="echo no disk; false")
    with pytest.raises(RendezvousError, match="failed preflight: the command exited with code 1: no disk"):
        elastic_launch(config, "true")()


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda gpus, lab: gpus.set_memory(2, {1: 70_000}), None),  # the two workers do not use it
        (lambda gpus, lab: gpus.set_memory(1, {1: 70_000}), "GPU 1 already has 68.8 of 80.0 GiB in use"),
        (lambda gpus, lab: gpus.lose(0), "GPU 0 does not answer (NVML error 15)"),
        (lambda gpus, lab: lab.touch("gpu1-errors"), "GPU 1 reports uncorrected memory errors (2 since"),
        (lambda gpus, lab: lab.touch("driver-broken"), "the GPU driver exited with code 1 (error 803)"),
    ],
)
def test_gpus_must_answer_be_free_and_have_no_uncorrected_errors(lab, spoil, said):
    spoil(gpus := FakeGpus(lab), lab)
    agent = gpus.start("--preflight", "--nproc-per-node=2", lab.script(""))
    assert (
        agent.wait() == (75 if said else 0) and (said or "preflight without a partner took") in agent.stderr
    )


def test_a_gpu_without_ecc_passes(lab):
    assert FakeGpus(lab).start("--preflight", "--nproc-per-node=3", lab.script("")).wait() == 0
