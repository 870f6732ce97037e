"""The GPUs that this process's workers will see."""

import os
import re
import sys
from pathlib import Path

from elaunch.errors import NodeError

PROBE_TIMEOUT_S = 120.0
_PROBE = Path(__file__).with_name("gpu_probe.py")


def has_nvidia_driver(root: Path = Path("/")) -> bool:
    return (root / "dev/nvidiactl").exists()


def visible_gpus(root: Path) -> list[str]:
    """Returns the PCI address of each NVIDIA or AMD GPU, by the index that torch.cuda gives it."""
    has_nvidia = has_nvidia_driver(root) or (root / "dev/dxg").exists()  # the latter is WSL's
    return (_ask_driver("CUDA") if has_nvidia else []) or _amd_gpus(root)


def visible_xpus(root: Path, *, discrete_only: bool) -> int:
    """Counts Intel GPUs. As in torch, an integrated one counts only where there is no discrete one."""
    kinds = _ask_driver("Level Zero") if (root / "dev/dri").exists() else []
    return kinds.count("discrete") or (0 if discrete_only else len(kinds))


def listed_devices(text: str) -> list[str]:
    """Splits a CUDA_VISIBLE_DEVICES value. An invalid entry ends the list, and a repeat voids it."""
    devices: list[str] = []
    for entry in map(str.strip, text.split(",")):
        if index := re.match(r"\+?([0-9]{1,9})", entry):
            entry = str(int(index[1]))
        elif not entry.startswith(("GPU-", "MIG-")):
            break
        if entry in devices:
            return []
        devices.append(entry)
    return devices


def probe_command(api: str) -> list[str]:
    return [sys.executable, "-I", "-S", str(_PROBE), api]


def devices_in(output: str) -> list[str]:
    """Returns the probe's lines, without what a driver printed."""
    return [line.removeprefix("device ") for line in output.splitlines() if line.startswith("device ")]


def _ask_driver(api: str) -> list[str]:
    import subprocess

    probe = subprocess.Popen(
        probe_command(api),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    try:
        output = probe.communicate(timeout=PROBE_TIMEOUT_S)[0]
    except subprocess.TimeoutExpired:
        probe.kill()  # Not waited for: a process that is stuck in the driver may never die.
        problem = f"no answer in {PROBE_TIMEOUT_S:g} s"
    else:
        if probe.returncode == 0:
            return devices_in(output)
        problem = output.strip().rpartition("\n")[2] or f"status {probe.returncode}"
    raise NodeError(
        f"the {api} driver could not list this node's GPUs ({problem}): repair the driver, "
        "or give --nproc-per-node a number and leave out the other GPU options"
    )


def _amd_gpus(root: Path) -> list[str]:
    gpus = []
    nodes = (root / "sys/class/kfd/kfd/topology/nodes").glob("[0-9]*")
    for node in sorted(nodes, key=lambda path: int(path.name)):
        try:
            lines = (node / "properties").read_text().splitlines()
        except OSError:  # The device cgroup hides this one.
            continue
        facts = {name: int(value) for name, value in map(str.split, lines)}
        if facts.get("simd_count") and os.access(
            root / f"dev/dri/renderD{facts['drm_render_minor']}", os.W_OK
        ):
            bus, slot = divmod(facts["location_id"], 256)
            address = f"{facts.get('domain', 0):04x}:{bus:02x}:{slot >> 3:02x}.0"
            gpus.append((f"GPU-{facts.get('unique_id', 0):016x}", address))
    # ROCr narrows the devices first, and HIP chooses among what is left.
    gpus = _select(gpus, os.environ.get("ROCR_VISIBLE_DEVICES"))
    gpus = _select(gpus, os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES")))
    return [address for _, address in gpus]


def _select(gpus: list[tuple[str, str]], text: str | None) -> list[tuple[str, str]]:
    if text is None:
        return gpus
    chosen = []
    for entry in listed_devices(text):
        matches = [gpu for index, gpu in enumerate(gpus) if entry == str(index) or gpu[0].startswith(entry)]
        if len(matches) != 1:
            break
        chosen += matches
    return chosen
