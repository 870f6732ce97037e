"""The machine under test, and jobs of train.py on it."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.waiting import wait_until

ELAUNCH = [sys.executable, "-m", "elaunch"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
WORKERS = 2
ROUND_TIMEOUT_S = 150  # NCCL can take a minute to end a worker, and the first compilation as long

_TRAIN = Path(__file__).with_name("train.py")
_DESCRIBE = """
import json, torch
gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
nccl = ".".join(map(str, torch.cuda.nccl.version())) if gpus else None
print(json.dumps([torch.__version__, nccl, [[gpu.name, str(gpu.uuid)] for gpu in gpus]]))
"""


@dataclass(frozen=True)
class Machine:
    description: str
    gpu_uuids: list[str]  # empty for a run on CPU

    @classmethod
    def find(cls, cpu):
        """Asks in another process, so that this one holds no memory on a GPU."""
        asked = subprocess.run([sys.executable, "-c", _DESCRIBE], capture_output=True, text=True, timeout=180)
        if asked.returncode:
            sys.exit(f"{sys.executable} cannot use torch: {asked.stderr.strip().splitlines()[-1]}")
        torch, nccl, gpus = json.loads(asked.stdout.splitlines()[-1])
        if cpu:
            return cls(f"torch {torch} on CPU, with gloo", [])
        if not gpus:
            sys.exit(f"torch {torch} sees no GPU. To run the checks on CPU and gloo, give --cpu.")
        return cls(
            f"torch {torch} on {len(gpus)} x {gpus[0][0]}, with NCCL {nccl}", [uuid for _, uuid in gpus]
        )


class Job:
    """Two workers of train.py, with checkpoints of their own. `options` are that script's."""

    def __init__(self, lab, machine, flags, options, launcher=ELAUNCH):
        self.round, self.killed_at = 0, None
        env = {
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # without it, most of torchrun's restarts fail
            "TORCHINDUCTOR_CACHE_DIR": str(lab.folder / "compiled"),
            "TRITON_CACHE_DIR": str(lab.folder / "compiled/triton"),
        }
        if not machine.gpu_uuids:
            env["CUDA_VISIBLE_DEVICES"] = ""
        command = [*launcher, f"--nproc-per-node={WORKERS}", "--max-restarts=3", *flags, _TRAIN]
        self.agent = lab.spawn(*command, f"--name=job{len(lab.agents)}", *options, env=env)

    def wait(self, what):
        """What each worker of the current round told."""

        def told():
            return self.agent.told(what, round=self.round)

        wait_until(
            lambda: self.agent.process.poll() is not None or len(told()) == WORKERS,
            f"{what!r} in round {self.round}",
            ROUND_TIMEOUT_S,
        )
        assert len(told()) == WORKERS, f"the job ended without {what!r} in round {self.round}"
        return told()

    def kill_worker(self):
        victim = self.wait("held")[-1]["pid"]
        self.killed_at = time.time()
        os.kill(victim, signal.SIGKILL)
        self.round += 1

    def finish(self):
        """Gives each rank's hash of its weights."""
        weights = [worker["weights"] for worker in self.wait("done")]
        assert self.agent.wait() == 0
        return weights
