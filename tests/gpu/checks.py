"""What bin/test-gpu checks. A check takes a `Lab` and the `Machine`, and returns what it found."""

import functools
import itertools
import json
import subprocess
from pathlib import Path

from elaunch.agent.hardware import gpus
from elaunch.agent.hardware.counting import count_workers
from tests.gpu.jobs import ELAUNCH, TORCHRUN, Job

KILLS = 2
MEMORY_SLACK = 200 * 2**20  # less than one CUDA context
PHASES = ("start", "imports", "CUDA", "NCCL", "model", "compiling")

TELL_GPUS = """
    import torch
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    tell("sees", uuids=[str(gpu.uuid) for gpu in gpus])
"""

FILL_GPU = """
    import torch
    ballast = torch.ones(torch.cuda.mem_get_info()[1] // 4, dtype=torch.uint8, device="cuda")
    tell("filled")
    wait_for("done")
"""


def counting(lab, machine):
    def seen(*flags, **env):
        agent = lab.spawn(*ELAUNCH, *flags, lab.script(TELL_GPUS), env=env)
        assert agent.wait() == 0
        return [worker["uuids"] for worker in agent.told("sees")]

    uuids = machine.gpu_uuids
    hidden = lab.spawn(
        *ELAUNCH, "--nproc-per-node=gpu", lab.script(TELL_GPUS), env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert hidden.wait() == 75 and "found no GPU" in hidden.stderr
    if not uuids:
        counted = lab.spawn(
            *ELAUNCH, "--nproc-per-node=auto", lab.script("tell('up')"), env={"CUDA_VISIBLE_DEVICES": ""}
        )
        assert counted.wait() == 0 and len(counted.told("up")) == count_workers("cpu")
        assert seen("--virtual-local-rank", CUDA_VISIBLE_DEVICES="GPU-none") == [[]]
        return "without a GPU, gpu exits with 75 and auto counts CPUs"
    assert seen("--nproc-per-node=gpu") == [uuids] * len(uuids)
    assert seen("--nproc-per-node=auto", "--virtual-local-rank") == [[uuid] for uuid in uuids]
    assert seen("--nproc-per-node=gpu", CUDA_VISIBLE_DEVICES=f"GPU-{uuids[-1]}") == [uuids[-1:]]
    return f"{len(uuids)} GPU(s), in the order that torch sees"


def preflight(lab, machine):
    """An idle GPU passes, and one that another program fills does not."""
    command = [*ELAUNCH, "--preflight", "--rdzv-conf=join_timeout=5", lab.script("tell('up')")]
    idle = lab.spawn(*command)
    assert idle.wait() == 0 and idle.told("up")
    if not machine.gpu_uuids:
        return "a node without a GPU passed"
    other = lab.spawn(*ELAUNCH, lab.script(FILL_GPU, "fill.py"))
    other.wait_told("filled")
    busy = lab.spawn(*command)
    found = busy.wait_said(r"GPU \d+ already has .* in use")[0]
    assert busy.wait() != 0 and not busy.told("up")
    lab.touch("done")
    assert other.wait() == 0
    return f"the idle GPU passed, and then: {found}"


def restarts(lab, machine, options):
    """Killed twice, warm or cold, a job ends with the weights of an undisturbed one, and always finds a clean GPU."""
    undisturbed = Job(lab, machine, ["--warm=off"], options).finish()
    for warm in ("off", "auto"):
        job = Job(lab, machine, [f"--warm={warm}"], [*options, "--ballast", f"--faults={KILLS}"])
        at_first = job.wait("memory")
        if machine.gpu_uuids:
            job.wait("held")
            _check_nvml_sees(at_first[0]["ballast"])
        for _ in range(KILLS):
            _kill_when_ready(job, warm)
            for before, now in zip(at_first, job.wait("memory"), strict=True):
                assert not now["survivors"], f"round {job.round} started beside {now['survivors']}"
                missing = before["free"] - now["free"]
                assert missing < MEMORY_SLACK, f"round {job.round} started with {missing >> 20} MiB less"
            assert all(worker["step"] > 1 for worker in job.wait("stepped"))
        assert job.finish() == undisturbed, f"the weights differ with --warm={warm}"
        assert job.agent.stderr.count(", warm") == (KILLS if warm == "auto" else 0)
    gone = "the GPU's memory was back" if machine.gpu_uuids else "the old workers were gone"
    return f"equal weights after {KILLS} cold and {KILLS} warm restarts; {gone} each time"


def restart_time(lab, machine):
    """From a kill to the next step on the slower rank. The first round has filled the compiler's cache."""
    rows = [f"{'seconds':14}" + "".join(f"{title:>10}" for title in (*PHASES, "total"))]
    for title, launcher, warm in (
        ("torchrun", TORCHRUN, None),
        ("elaunch, cold", ELAUNCH, "off"),
        ("elaunch, warm", ELAUNCH, "auto"),
    ):
        job = Job(lab, machine, [f"--warm={warm}"] if warm else [], ["--compile", "--faults=1"], launcher)
        _kill_when_ready(job, warm)
        workers = job.wait("stepped")
        assert all(worker["graphs"] for worker in workers), "nothing was compiled"
        ends = [job.killed_at, *(max(worker["reached"][phase] for worker in workers) for phase in PHASES)]
        times = [*(end - start for start, end in itertools.pairwise(ends)), ends[-1] - ends[0]]
        rows.append(f"{title:14}" + "".join(f"{seconds:10.2f}" for seconds in times))
        job.finish()
        assert (", warm" in job.agent.stderr) == (warm == "auto")
    return "one restart each\n" + "\n".join(rows)


def _check_nvml_sees(size):
    """The agent's wait for GPU memory rests on this reading, and on NVML and CUDA giving the same address."""
    output = subprocess.check_output(gpus.probe_command("NVML"), text=True, timeout=60)
    used = {address: used for address, _, used, *_ in map(json.loads, gpus.devices_in(output))}
    assert used.get(gpus.visible_gpus(Path("/"))[0], 0) >= size, f"NVML does not show {size} bytes: {output}"


def _kill_when_ready(job, warm):
    job.wait("held")
    if warm == "auto":
        job.agent.wait_said("warm starts are ready")
    job.kill_worker()


CHECKS = {"counting": counting}
ALONE = {
    "preflight": preflight,
    "ddp": functools.partial(restarts, options=[]),
    "fsdp": functools.partial(restarts, options=["--fsdp"]),
    "restart-time": restart_time,
}
