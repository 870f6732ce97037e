"""Agents that see three stand-in GPUs, through real libraries built from fake_gpus.c."""

import subprocess
import sys
from pathlib import Path

# Only root could make the device file that the agent looks for.
_ELAUNCH = (
    "from elaunch.agent.hardware import gpus; gpus.has_nvidia_driver = lambda *_: True;"
    "from elaunch.__main__ import main; main()"
)


class FakeGpus:
    def __init__(self, lab):
        self._lab, self._libraries = lab, lab.folder / "driver"
        self._libraries.mkdir()
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", self._libraries / "libcuda.so.1", source], check=True)
        (self._libraries / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
        for gpu in range(3):
            self.set_memory(gpu, {})

    def start(self, *arguments, env=None):
        env = {"LD_LIBRARY_PATH": str(self._libraries), "CUDA_VISIBLE_DEVICES": "0,1,2"} | (env or {})
        return self._lab.spawn(sys.executable, "-c", _ELAUNCH, *arguments, env=env)

    def set_memory(self, gpu, mib_by_pid):
        partial = self._lab.folder / "gpu.partial"
        partial.write_text("".join(f"{pid} {mib}\n" for pid, mib in mib_by_pid.items()))
        partial.rename(self._lab.folder / f"gpu{gpu}")

    def lose(self, gpu):
        (self._lab.folder / f"gpu{gpu}").unlink()
