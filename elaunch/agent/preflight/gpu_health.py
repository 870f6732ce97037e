"""Whether this node's NVIDIA GPUs answer, have their memory free and report no uncorrected errors."""

import json

from elaunch.agent.hardware import gpus
from elaunch.agent.host import Host
from elaunch.agent.processes.commands import run_command

# The driver keeps some memory for itself, and so may a display.
MAX_USED_SHARE = 0.1
MAX_USED_BYTES = 2**30

_MAX_OUTPUT_BYTES = 2**20


async def gpu_problem(host: Host) -> str:
    """Returns what is wrong with our GPUs, or nothing. Local rank N uses GPU N, and other jobs may use the rest."""
    if not gpus.has_nvidia_driver() or host.environment.get("CUDA_VISIBLE_DEVICES") == "":
        return ""
    spec, answers = host.group.spec, []
    for api in ("CUDA", "NVML health"):
        argv, timeout_s = gpus.probe_command(api), spec.health_check_timeout / 2
        problem, output = await run_command(
            host.keeper, argv, host.environment, timeout_s, tail_bytes=_MAX_OUTPUT_BYTES
        )
        if problem:
            last_line = output.rpartition("\n")[2]
            return f"a call to the GPU driver {problem}" + (f" ({last_line})" if last_line else "")
        answers.append(gpus.devices_in(output))
    ours = answers[0][: spec.local_world_size]
    for address, index, error, used, total, uncorrected in map(json.loads, answers[1]):
        # CUDA leaves out a GPU that has fallen off the bus, and NVML no longer knows its address.
        if address not in ours and (address or len(ours) == spec.local_world_size):
            continue
        if error:
            return f"GPU {index} does not answer (NVML error {error})"
        if uncorrected:
            return (
                f"GPU {index} reports uncorrected memory errors ({uncorrected} since the driver was loaded)"
            )
        if used > max(MAX_USED_SHARE * total, MAX_USED_BYTES):
            return f"GPU {index} already has {used / 2**30:.1f} of {total / 2**30:.1f} GiB in use"
    return ""
