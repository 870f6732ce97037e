"""Whether NVIDIA GPUs still hold memory for workers that are gone.

The driver can take longer to free a process's memory than the process takes to vanish. Meanwhile it lists the memory
under the dead pid, or under none. Other jobs may use the GPU too, so what counts is the growth of the memory that
no such job owns.
"""

import os
from dataclasses import dataclass

import msgspec

from elaunch.agent.hardware import gpus
from elaunch.agent.host import Host
from elaunch.agent.processes.commands import run_command

SLACK_BYTES = 256 * 2**20  # the driver's own use varies a little

_MAX_OUTPUT_BYTES = 2**20


@dataclass(frozen=True)
class GpuUsage:
    index: int  # as nvidia-smi shows it
    used_bytes: int
    bytes_by_pid: dict[int, int]

    def unowned_bytes(self, before: "GpuUsage") -> int:
        """Returns the memory of no live process.

        A pid from before the round counts as alive, since in a container the pids may be the host's.
        """
        return self.used_bytes - sum(
            size
            for pid, size in self.bytes_by_pid.items()
            if pid in before.bytes_by_pid or os.path.exists(f"/proc/{pid}")
        )


class GpuMemory:
    def __init__(self, host: Host, timeout_s: float) -> None:
        self._host, self._timeout_s = host, timeout_s
        self._before: dict[str, GpuUsage] | None = None  # by PCI address, when the GPUs were last found clean
        self._ours: list[str] | None = None

    async def problem(self) -> str:
        """Returns what is wrong with the GPUs. Call it only while no worker runs; the first call takes a baseline."""
        if self._before == {}:
            return ""
        failure, now = await self._read_usage()
        if self._before is None:
            if failure:
                self._host.console.say(f"restarts will not wait for GPU memory, since {failure}")
        elif failure:
            return failure
        else:
            for address, before in self._before.items():
                if (change := _describe_change(before, now.get(address))) and await self._is_ours(address):
                    return change
        self._before = now
        return ""

    async def _read_usage(self) -> tuple[str, dict[str, GpuUsage]]:
        failure, devices = await self._ask_driver("NVML")
        usage = {
            address: GpuUsage(index, used, dict(processes))
            for address, index, used, processes, *_ in map(msgspec.json.decode, devices)
        }
        return failure, usage

    async def _is_ours(self, address: str) -> bool:
        """Returns whether a worker uses this GPU, if local rank N uses GPU N. Only CUDA knows their order."""
        if self._ours is None:
            failure, addresses = await self._ask_driver("CUDA")
            if failure:
                return True
            self._ours = addresses[: self._host.group.spec.local_world_size]
        return address in self._ours

    async def _ask_driver(self, api: str) -> tuple[str, list[str]]:
        host, argv = self._host, gpus.probe_command(api)
        problem, output = await run_command(
            host.keeper, argv, host.environment, self._timeout_s, tail_bytes=_MAX_OUTPUT_BYTES
        )
        if not problem:
            return "", gpus.devices_in(output)
        await self._host.keeper.sweep()
        last_line = output.rpartition("\n")[2]
        return f"a call to {api} {problem}" + (f" ({last_line})" if last_line else ""), []


def _describe_change(before: GpuUsage, now: GpuUsage | None) -> str:
    if now is None:
        return f"GPU {before.index} no longer answers"
    held = now.unowned_bytes(before) - before.unowned_bytes(before)
    if held > SLACK_BYTES:
        return f"GPU {now.index} still holds {held / 2**30:.1f} GiB for ended processes"
    return ""
