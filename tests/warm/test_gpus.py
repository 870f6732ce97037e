"""A template and a stand-in for the CUDA driver, which notes each process that takes memory on a GPU."""

import subprocess

import pytest

from tests.warm.rig import Job, install, script

DRIVER = r"""
    #include <stdio.h>
    #include <stdlib.h>
    #include <string.h>
    #include <unistd.h>
    static int status = 3;  /* CUDA_ERROR_NOT_INITIALIZED */
    static char device[64];
    int cuInit(unsigned flags) {
        const char *visible = getenv("CUDA_VISIBLE_DEVICES");
        if (status == 3) {
            snprintf(device, sizeof device, "%s", visible ? visible : "0");
            status = *device && *device != '-' ? 0 : 100;  /* CUDA_ERROR_NO_DEVICE */
        }
        return status;
    }
    int cuDeviceGetCount(int *count) { *count = !status; return status; }
    int take_memory(void) {
        if (status) return status;
        FILE *log = fopen("memory", "a");
        fprintf(log, "%d %s\n", getpid(), device);
        return fclose(log);
    }
"""
LOADS = "import ctypes; driver = ctypes.CDLL('./libcuda.so.1')"
TAKES = "import loads; STATUS = loads.driver.cuInit(0) or loads.driver.take_memory()"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "before", "devices"),
    [
        (["--virtual-local-rank"], "", ["4", "5"]),
        ([], "", ["4,5", "4,5"]),
        ([], "os.environ['CUDA_VISIBLE_DEVICES'] = '5'", ["5", "5"]),
    ],
    ids=["virtual local rank", "plain", "set by the script"],
)
def test_a_template_takes_no_memory_and_its_workers_get_their_gpus(lab, flags, before, devices):
    compiler = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", "-xc", "-"]
    subprocess.run(compiler, input=DRIVER, text=True, cwd=lab.folder, check=True)
    install(lab, loads=LOADS, takes=TAKES)
    program = script(lab, f"{before}\nimport loads, takes", "status=takes.STATUS")
    job = Job(lab, *flags, program, env={"CUDA_VISIBLE_DEVICES": "4,5"}).ready()
    cold, warm = job.up(), job.restart()
    assert [(worker["preloaded"], worker["status"]) for worker in warm] == [(["loads"], 0)] * 2
    assert sorted((lab.folder / "memory").read_text().splitlines()) == sorted(
        f"{worker['pid']} {devices[worker['rank']]}" for worker in cold + warm
    )
    job.agent.wait_said("takes touches a GPU at import")
    job.finish()
