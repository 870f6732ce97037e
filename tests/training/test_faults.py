"""Real jobs, disturbed at every step or resized, against an undisturbed run."""

import pickle
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from elaunch.training import trees
from tests.support.waiting import wait_until

JOB = Path(__file__).with_name("job.py")
STEPS = 8
slow = pytest.mark.optin
pytestmark = pytest.mark.timeout(900)


def start(lab, name, ranks, *arguments):
    flags = [f"--nproc-per-node={ranks}", f"--checkpoint-dir={name}", "--shutdown-timeout=120"]
    if "--kill" in arguments:
        flags += [f"--max-restarts={STEPS}", "--warm=always"]
    return lab.start(*flags, JOB, f"--out={name}", *arguments)


def run(lab, *arguments):
    agent = start(lab, *arguments)
    assert agent.wait(400) == 0, agent
    return agent


def results(lab, name, ranks):
    return [pickle.loads((lab.folder / f"{name}-{rank}.pickle").read_bytes()) for rank in range(ranks)]


def first_steps(agent):
    return [int(step) for step in re.findall(r"begins with step (\d+)", agent.stdout)]


FORKED = """
    import multiprocessing, os, torch, torch._dynamo, torch.distributed as dist
    from elaunch.training import steps

    def train(rank, total):
        torch.manual_seed(rank)
        layers = [torch.nn.Linear(9, 37), torch.nn.BatchNorm1d(37), torch.nn.Dropout(), torch.nn.Linear(37, 41)]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in steps(total, model=model, optimizer=optimizer):
            optimizer.zero_grad()
            model(torch.randn(8, 9)).square().mean().backward()
            optimizer.step()
        return [each.tolist() for each in model.state_dict().values()]

    def main(rank):
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/init", rank=rank, world_size=3)
        os.environ["ELAUNCH_CHECKPOINT_DIR"] = "calm"
        wanted = train(rank, 4)
        os.environ["ELAUNCH_CHECKPOINT_DIR"] = "stopped"
        os.write(1, f"{[train(rank, total) for total in range(1, 5)][-1] == wanted}\\n".encode())
        dist.barrier()

    for rank in range(3):
        multiprocessing.get_context("fork").Process(target=main, args=(rank,)).start()
"""


def test_three_ranks_resume_exactly_and_store_what_they_share_once(lab):
    """The ranks are forked, so that this quick sample imports torch only once."""
    job = lab.spawn(sys.executable, lab.script(FORKED, prelude=""), env={"OMP_NUM_THREADS": "1"})
    job.wait(400)
    assert job.stdout.split() == ["True"] * 3, job
    last = max((lab.folder / "stopped").glob("step-*"))
    first, second = (load_file(last / f"rank-{rank}.safetensors") for rank in (0, 1))
    assert {"model.0.weight", "optimizer.state.0.exp_avg"} <= first.keys()
    assert "model.1.running_mean" in second
    assert not [name for name in second if re.search("weight|bias|optimizer", name)]


@slow
@pytest.mark.parametrize(
    ("ranks", "wrap"),
    [
        *((ranks, "ddp") for ranks in (1, 2, 3, 4)),
        *((3, wrap) for wrap in ("inner", "static", "compiled", "fsdp", "none")),
    ],
)
def test_a_kill_after_every_step_changes_nothing(lab, ranks, wrap):
    arguments = [f"--wrap={wrap}"]
    run(lab, "calm", ranks, *arguments)
    assert first_steps(run(lab, "killed", ranks, *arguments, "--kill")) == list(range(1, STEPS + 1))
    np.testing.assert_equal(results(lab, "killed", ranks), results(lab, "calm", ranks))


@slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_sigterm_at_any_step_changes_nothing(lab, ctl, ranks):
    def stop_in(name, step):
        (lab.folder / "go").unlink(missing_ok=True)
        agent = start(lab, name, ranks, f"--hold={step}")
        wait_until(lambda: agent.stdout.count("holding") == ranks, lambda: agent, 200)
        agent.signal(signal.SIGTERM)
        if step > 1:  # Before their first step has ended, the workers simply get the signal.
            ctl.status(until=lambda status: status["phase"] == "ending")
            lab.touch("go")
        assert agent.wait(200) == 128 + signal.SIGTERM
        assert not list(lab.folder.glob(f"{name}-*.pickle"))
        return first_steps(agent)

    run(lab, "calm", ranks)
    for name, stops, wanted in (("odd", (1, 3, 5, 7), [1, 1, 4, 6, 8]), ("even", (2, 4, 6, 8), [1, 3, 5, 7])):
        began_with = [first for step in stops for first in stop_in(name, step)]
        assert began_with + first_steps(run(lab, name, ranks)) == wanted
        np.testing.assert_equal(results(lab, name, ranks), results(lab, "calm", ranks))


@slow
@pytest.mark.parametrize("wraps", ["ddp ddp ddp", "fsdp fsdp fsdp", "compiled fsdp none"])
def test_two_ranks_become_three_and_then_one_with_the_same_samples_and_weights(lab, wraps):
    run(lab, "calm", 1, "--plain")
    [calm] = results(lab, "calm", 1)
    for ranks, wrap, taken in zip((2, 3, 1), wraps.split(), ([1, 2], [3, 4, 5], [6, 7, 8]), strict=True):
        agent = run(lab, "resized", ranks, "--plain", f"--wrap={wrap}", f"--leave-after={taken[-1]}")
        assert first_steps(agent) == taken[:1]
        assert ("the ranks differed in stats.draws" in agent.stderr) == (ranks != 2)
        stats = [each["stats"] for each in results(lab, "resized", ranks)]
        for step in taken:
            assert [index for each in stats for index in each["samples"][step]] == calm["stats"]["samples"][
                step
            ]
            *own, shared = zip(*(each["draws"][step] for each in stats), strict=True)
            assert [len(set(draws)) for draws in own] == [ranks] * 4
            assert set(shared) == {calm["stats"]["draws"][step][-1]}
    [resized] = results(lab, "resized", 1)
    assert resized["scheduler"] == calm["scheduler"]
    for path, wanted in trees.walk({name: calm[name] for name in ("model", "optimizer")}):
        if isinstance(wanted, np.ndarray):
            np.testing.assert_allclose(trees.at(resized, path), wanted, rtol=1e-9, atol=1e-12)


@slow
def test_a_model_that_each_rank_trains_on_its_own_refuses_another_size(lab):
    run(lab, "own", 2, "--wrap=none", "--leave-after=2")
    agent = start(lab, "own", 3, "--wrap=none")
    assert agent.wait(400) == 1
    assert "saved by 2 ranks and now there are 3, but each rank had its own model" in agent.stderr
    assert first_steps(agent) == []


@slow
def test_it_resumes_exactly_under_torchrun(lab):
    def torchrun(name, *arguments):
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        env = {"ELAUNCH_CHECKPOINT_DIR": name}
        job = lab.spawn(*command, "--nproc-per-node=3", JOB, f"--out={name}", *arguments, env=env)
        assert job.wait(400) == 0, job
        return job

    torchrun("calm")
    torchrun("stopped", "--leave-after=4")
    assert torchrun("stopped").stderr.count("resuming after step 4") == 1
    np.testing.assert_equal(results(lab, "stopped", 3), results(lab, "calm", 3))
    assert "model.0.weight" not in load_file(max(lab.folder.glob("stopped/step-*/rank-2.safetensors")))
