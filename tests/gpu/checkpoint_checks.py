"""bin/test-gpu's checks of saving and resuming. The oracle is an undisturbed run."""

import functools
import statistics
from pathlib import Path

from tests.gpu.jobs import ELAUNCH

JOB_TIMEOUT_S = 150

_HERE = Path(__file__).parent
_OVERLAPPED = _HERE.parent / "training/overlapped.py"

SAVE = """
    import torch
    from elaunch import checkpoint
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if "unpinned" in sys.argv:
        from elaunch.checkpoint import cuda
        cuda._PORTABLE = 2**20  # The driver refuses this flag.
    def state(step):
        torch.manual_seed(step)
        big = torch.randn(4096, 4096, device=device)
        image = torch.randn(8, 3, 9, 9, device=device).contiguous(memory_format=torch.channels_last)
        return [big, big[5:9], big.t().bfloat16(), image, big[0] > 0, torch.tensor(step, device=device), torch.ones(3)]
    if saved := checkpoint.latest():
        assert all(torch.equal(a, b.cpu()) for a, b in zip(saved.load(), state(saved.step), strict=True))
        tell("equal", step=saved.step)
    else:
        for step in (1, 2, 3):
            checkpoint.save(step, now := state(step))
            for tensor in now:
                tensor.zero_()
        os.kill(os.getpid(), signal.SIGKILL)
"""

FROM_HERE = """
    import json, os, signal, sys
    import torch
    from elaunch.training import steps
    from elaunch.worker import restart_from_here
    def tell(what, **facts):
        print("TOLD", json.dumps(facts | dict(what=what, rank=0, round=0)), flush=True)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    device = "cpu" if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else "cuda"  # Asking torch would start the driver.
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Dropout())
    if "early" in sys.argv:
        model.to(device)
    tell("set up")
    restart_from_here()
    optimizer = torch.optim.Adam(model.to(device).parameters())
    for step in steps(20, model=model, optimizer=optimizer):
        optimizer.zero_grad()
        model(torch.randn(4, 512, device=device)).square().mean().backward()
        optimizer.step()
        if "kill" in sys.argv and (os.environ["ELAUNCH_ROUND"], step) == ("0", 10):
            os.kill(os.getpid(), signal.SIGKILL)
    tell("done", state=model[0].weight.double().sum().item())
"""


def plain_save(lab, machine):
    script = lab.script(SAVE)
    pinned, unpinned = _run(lab, ["--max-restarts=1", script], ["--max-restarts=1", script, "unpinned"])
    for agent in (pinned, unpinned):
        assert [told["step"] for told in agent.told("equal")] == [3]
    assert "cannot be pinned" not in pinned.stderr
    assert ("cannot be pinned" in unpinned.stderr) == bool(machine.gpu_uuids)
    return "what save() was given came back, though it was overwritten at once; also when pinning failed"


def steps_resume(lab, machine, habits, workers=1):
    """The script also compares every checkpoint with the state at its step."""
    habits = [each for each in habits.split() if machine.gpu_uuids or each != "graph"]
    command = [f"--nproc-per-node={workers}", "--max-restarts=1", _OVERLAPPED, *habits]
    undisturbed, killed = _run(lab, command, [*command, "kill"])
    assert len(_states(killed)) == workers and _states(killed) == _states(undisturbed)
    assert killed.told("began", round=1)[0]["step"] >= 7
    checked = undisturbed.told("checked", rank=0)
    sizes = ", ".join(f"{size / 2**20:.0f}" for size in checked[-1]["sizes"])
    saved = sorted({told["step"] for told in checked})
    return f"equal state after a kill; steps {saved} were saved, in shares of {sizes} MiB"


def callback_resume(lab, machine, framework):
    command = ["--nproc-per-node=2", "--max-restarts=1", _HERE / "frameworks.py", framework]
    undisturbed, killed = _run(lab, command, [*command, "kill"])
    assert len(_states(killed)) == 2 and _states(killed) == _states(undisturbed)
    began = killed.told("began", round=1)[0]["step"]
    assert began > 1, "nothing had been saved"
    return f"equal weights on two ranks after a kill, and a resume at step {began}"


def from_here(lab, machine):
    command = ["--max-restarts=1", lab.script(FROM_HERE, prelude="")]
    undisturbed, late, early = _run(lab, command, [*command, "kill"], [*command, "kill", "early"])
    assert _states(late) == _states(early) == _states(undisturbed) != []
    assert len(late.told("set up")) == 1
    # A process that has used the GPU cannot be forked.
    assert len(early.told("set up")) == (2 if machine.gpu_uuids else 1)
    return "the set-up was skipped if it had left the GPU alone, and the weights were equal either way"


def stall(lab, machine):
    (agent,) = _run(lab, [_HERE / "stall.py"])
    (told,) = agent.told("times")
    rows = [f"{'milliseconds a step':28}{'median':>10}{'longest':>10}"]
    for title, times in told["times"].items():
        rows.append(f"{title:28}{statistics.median(times) * 1e3:10.1f}{max(times) * 1e3:10.1f}")
    assert told["saved"] >= told["steps"] - 1, "steps() had stopped saving"
    return f"{told['mib']} MiB, saved at every step\n" + "\n".join(rows)


def _run(lab, *commands):
    agents = [lab.spawn(*ELAUNCH, *each) for each in commands]
    assert [agent.wait(JOB_TIMEOUT_S) for agent in agents] == [0] * len(agents)
    return agents


def _states(agent):
    return [told["state"] for told in agent.told("done")]


CHECKS = {
    "trainer": functools.partial(callback_resume, framework="transformers"),
    "lightning": functools.partial(callback_resume, framework="lightning"),
    "steps": functools.partial(steps_resume, habits=""),
    "steps-in-place": functools.partial(steps_resume, habits="clip average zero-in-place swap"),
    "steps-graph": functools.partial(steps_resume, habits="graph"),
    "steps-ddp": functools.partial(steps_resume, habits="one-item", workers=2),
    "save": plain_save,
    "from-here": from_here,
}
ALONE = {"stall": stall}
