"""A learner and three actors, which all import torch. The actors restart alone, and one is killed every 3 s.

The learner takes one step for each batch that an actor sends over RPC, and an actor makes a batch in 20 ms. An actor is
back when the learner has had a call from the new process. The figure is the slowest of 8 kills. The step rates are
those of 24 s without kills and of 24 s with them, in one job. The job runs a copy of elaunch in a `site-packages`
folder, since warm starts preload no checkout. Ray's figure is the fastest of 3 kills of one actor with
`max_restarts`, until it answers a call. Ray runs in a network namespace, which needs root.

The last row kills a replica group of `examples/torchft_ddp.py`, until it has made its torchft `Manager` again. It gives
the slowest of 3 kills under elaunch, and the fastest under torchrun.
"""

import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

from benchmarks.launchers import OURS, QUICK, TORCHRUN, scratch_lab
from benchmarks.results import Row
from tests.support.agents import ROOT
from tests.support.network import Network
from tests.support.waiting import free_port, wait_until

WORKER = Path(__file__).with_name("roles_worker.py")
ACTORS, KILL_EVERY_S, SETTLE_S = 3, 3, 10
KILLS, PEER_KILLS, GROUP_KILLS = (2, 1, 1) if QUICK else (8, 3, 3)
JOB = f"""
[roles.learner]
script = ["{WORKER}", "learn"]

[roles.actor]
script = ["{WORKER}", "act"]
nproc_per_node = {ACTORS}
max_restarts = 100
restart = "worker"
service = true
"""


def side_packages(name):
    """Returns the variables for packages that bin/bench has put beside the environment."""
    folder = Path(sys.prefix, name, "site-packages")
    return {"PYTHONPATH": str(folder), "PATH": f"{folder}/bin:{os.environ['PATH']}"}


def wait_until_warm(job, units):
    """Waits until every unit has a template, and none has been built for a while."""
    wait_until(
        lambda: all(f"{unit}: warm starts are ready" in job.stderr for unit in units), lambda: job, 180
    )
    built = 0
    while built != (built := job.stderr.count("warm starts are ready")):
        time.sleep(SETTLE_S)


def kill_actors():
    """Returns each killed actor's time away, and the learner's step rates without and with the kills."""
    with scratch_lab() as lab:
        (lab.folder / "job.toml").write_text(JOB)
        installed = shutil.copytree(ROOT / "elaunch", lab.folder / "site-packages/elaunch").parent
        job = lab.spawn(*OURS, "--job=job.toml", env={"PYTHONPATH": str(installed)})
        pids = {line["rank"]: line["pid"] for line in job.wait_told("up", ACTORS)}
        wait_until_warm(job, [f"actor:{rank}" for rank in pids])
        span_s, began_at, away_s = KILLS * KILL_EVERY_S, time.time(), []
        time.sleep(span_s)
        for kill in range(KILLS):
            rank, killed_at = kill % ACTORS, time.time()
            os.kill(pids[rank], signal.SIGKILL)
            time.sleep(KILL_EVERY_S - 0.1)  # Reading the output meanwhile would take a core.
            back = job.wait_told("up", kill // ACTORS + 2, rank=rank)[-1]
            pids[rank] = back["pid"]
            away_s.append(back["at"] - killed_at)
            time.sleep(max(0, killed_at + KILL_EVERY_S - time.time()))
        steps = [float(at) - began_at for at in re.findall(r"STEP ([\d.]+)\n", job.stdout)]
        rates = [sum(start <= at < start + span_s for at in steps) / span_s for start in (0, span_s)]
        return away_s, *rates


def ray_away_s():
    with Network("a") as network, scratch_lab() as lab:
        command = [*network.on("a"), sys.executable, WORKER, "ray", PEER_KILLS, KILL_EVERY_S]
        driver = lab.spawn(*command, env=side_packages("ray") | {"RAY_USAGE_STATS_ENABLED": "0"})
        assert driver.wait(240) == 0, driver
        return [line["took_s"] for line in driver.told("back")]


def group_away_s(job, prefix):
    def starts():
        return re.findall(rf"(?m)^{re.escape(prefix)}started as pid (\d+) at ([\d.]+)", job.stdout)

    away_s = []
    for kill in range(GROUP_KILLS):
        wait_until(starts, lambda: job)
        killed_at = time.time()
        os.kill(int(starts()[-1][0]), signal.SIGKILL)
        time.sleep(KILL_EVERY_S)
        wait_until(lambda kill=kill: len(starts()) == kill + 2, lambda: job)
        away_s.append(float(starts()[-1][1]) - killed_at)
    return away_s


def torchft_away_s():
    env = side_packages("torchft") | {"STEPS": "1000000", "RUST_LOG": "warn"}
    with scratch_lab() as lab:
        job = lab.spawn(*OURS, "--job", ROOT / "examples/torchft_ddp.toml", env=env)
        wait_until_warm(job, ["train:0", "train:1"])
        ours = group_away_s(job, "[train:1:0] ")
    with scratch_lab() as lab:
        address = f"127.0.0.1:{free_port()}"
        lab.spawn(
            f"{env['PYTHONPATH']}/bin/torchft_lighthouse", f"--bind={address}", "--min_replicas=1", env=env
        )
        env |= {"TORCHFT_LIGHTHOUSE": f"http://{address}", "ELAUNCH_LOCAL_ADDR": "127.0.0.1"}
        env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "0"  # torchft needs the agent's store
        command = [*TORCHRUN, "--standalone", "--max-restarts=100", ROOT / "examples/torchft_ddp.py"]
        jobs = [lab.spawn(*command, env=env | {"REPLICA_GROUP_ID": group}) for group in "01"]
        return ours, group_away_s(jobs[1], "")


def run():
    away_s, calm_rate, rate = kill_actors()
    yield Row("A killed actor is back", "s", max(away_s), min(ray_away_s()), "Ray", limit=0.3)
    yield Row(
        "The learner's step rate while actors are killed",
        "steps/s",
        rate,
        calm_rate,
        "without kills",
        higher_is_better=True,
        min_ratio=0.95,
    )
    ours, theirs = torchft_away_s()
    yield Row("A killed torchft group is back", "s", max(ours), min(theirs), "torchrun", min_ratio=3.4 / 0.45)
