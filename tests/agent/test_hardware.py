import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from elaunch.agent.failures.oom import oom_kills
from elaunch.agent.hardware import gpu_probe, gpus
from elaunch.agent.hardware.counting import choose_workers, count_workers, virtual_rank_environment
from elaunch.errors import ConfigError
from tests.support.agents import ELAUNCH

V2 = {"proc/self/mountinfo": "1 0 0:1 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes files under a fake root, on a machine with 64 CPUs."""
    for name in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return write


@pytest.fixture
def driver(machine, monkeypatch):
    """Puts a script in the place of the one that asks the driver."""

    def install(code, device="dev/nvidiactl"):
        root = machine({device: "", "probe.py": code})
        monkeypatch.setattr(gpus, "_PROBE", root / "probe.py")
        return root

    return install


@pytest.mark.parametrize(("value", "count"), [(3, 3), (" 12\n", 12), ("CPU", 64), ("Auto", 64)])
def test_values(machine, value, count):
    assert count_workers(value, root=machine({})) == count


@pytest.mark.parametrize("value", [0, "-1", "", "2.5", "tpu", "²", "9" * 5000, True])
def test_bad_values(value):
    with pytest.raises(ConfigError, match="positive integer, auto, cpu, gpu or xpu"):
        count_workers(value)


@pytest.mark.parametrize("kind", ["gpu", "XPU"])
def test_missing_accelerator_is_an_error(machine, kind):
    with pytest.raises(ConfigError, match=f"found no {kind.upper()}"):
        count_workers(kind, root=machine({}))


def test_real_affinity_counts():
    code = (
        "import os; from elaunch.agent.hardware.counting import count_workers\n"
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(count_workers('cpu'))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], timeout=60) == b"1\n"


@pytest.mark.parametrize(
    ("above", "own", "count"),
    [
        ("max", "max", 64),
        ("250000", "max", 2),
        ("800000", "300000", 3),
        ("max", "5000", 1),
        ("9900000", "max", 64),
    ],
)
def test_tightest_cgroup_v2_quota_counts(machine, above, own, count):
    files = {
        "proc/self/cgroup": "0::/pod/job\n",
        "sys/fs/cgroup/pod/cpu.max": f"{above} 100000\n",
        "sys/fs/cgroup/pod/job/cpu.max": f"{own} 100000\n",
        "sys/fs/cgroup/other/cpu.max": "100000 100000\n",
    }
    assert count_workers("cpu", root=machine(V2 | files)) == count


def test_cgroup_v1_quota_in_a_container(machine):
    files = {
        "proc/self/cgroup": "3:cpuset:/\n2:cpu,cpuacct:/docker/a b/job\n0::/\n",
        "proc/self/mountinfo": "1 0 0:1 /docker/a\\040b /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
        "2 0 0:2 / /cg/set rw - cgroup cgroup rw,cpuset\n",
        "cg/cpu/cpu.cfs_quota_us": "-1\n",
        "cg/cpu/cpu.cfs_period_us": "100000\n",
        "cg/cpu/job/cpu.cfs_quota_us": "200000\n",
        "cg/cpu/job/cpu.cfs_period_us": "50000\n",
    }
    assert count_workers("cpu", root=machine(files)) == 4


def test_driver_is_asked_in_another_process_with_our_environment(driver, monkeypatch):
    root = driver(
        "import os\nprint('a warning')\nfor d in os.environ['CUDA_VISIBLE_DEVICES'][::2]: print('device', d)"
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,0")
    assert count_workers("gpu", root=root) == count_workers("auto", root=root) == 3
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert count_workers("auto", root=root) == 64


def test_broken_driver_is_not_taken_for_a_cpu_machine(driver):
    with pytest.raises(ConfigError, match=r"CUDA driver .*\(error 803\)"):
        count_workers("auto", root=driver("raise SystemExit('error 803')"))


def test_integrated_intel_gpu_counts_only_when_asked_for(driver):
    root = driver("print('device integrated')", device="dev/dri/renderD128")
    assert (count_workers("xpu", root=root), count_workers("auto", root=root)) == (1, 64)


def test_real_probe_finds_nothing_when_every_device_is_hidden(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.visible_gpus(machine({"dev/nvidiactl": ""})) == []


def test_cuda_calls():
    def store(target, value):
        target[0] = value
        return 0

    def bus_id(buffer, size, device):
        buffer.value = b"0000:%02X:00.0" % device.value
        return 0

    cuda = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGetCount=lambda count: store(count, 2),
        cuDeviceGet=lambda device, index: store(device, 0xDC - index),
        cuDeviceGetPCIBusId=bus_id,
    )
    assert gpu_probe.cuda_devices(cuda) == ["0000:dc:00.0", "0000:db:00.0"]
    cuda.cuInit = lambda flags: 100
    assert gpu_probe.cuda_devices(cuda) == []
    cuda.cuInit = lambda flags: 803
    with pytest.raises(SystemExit, match="error 803"):
        gpu_probe.cuda_devices(cuda)


@pytest.mark.parametrize(
    ("variables", "buses"),
    [
        ({}, ["01", "02", "03"]),
        ({"CUDA_VISIBLE_DEVICES": "2,0,7,1"}, ["03", "01"]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-0000000000000002,2", "HIP_VISIBLE_DEVICES": "1"}, ["03"]),
    ],
)
def test_amd_gpus(machine, monkeypatch, variables, buses):
    files = {"sys/class/kfd/kfd/topology/nodes/0/properties": "simd_count 0\n"}
    for node in (1, 2, 3, 4):
        files[f"sys/class/kfd/kfd/topology/nodes/{node}/properties"] = (
            f"simd_count 8\nlocation_id {node * 256}\ndomain 0\ndrm_render_minor {node}\nunique_id {node}\n"
        )
    root = machine(files | {f"dev/dri/renderD{node}": "" for node in (1, 2, 3)})
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert gpus.visible_gpus(root) == [f"0000:{bus}:00.0" for bus in buses]


@pytest.mark.parametrize(
    ("listed", "devices"),
    [
        ("3, 1,0", ["3", "1", "0"]),
        ("0,2,-1,1", ["0", "2"]),
        ("1gpu2,2ampere", ["1", "2"]),
        ("GPU-8932f937,GPU-aa", ["GPU-8932f937", "GPU-aa"]),
        ("MIG-GPU-89/1/0,MIG-ab", ["MIG-GPU-89/1/0", "MIG-ab"]),
        ("0,1,0", []),
        ("", []),
        ("NoDevFiles", []),
    ],
)
def test_virtual_ranks_follow_the_visible_devices(machine, monkeypatch, listed, devices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    expected = [{"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": device} for device in devices]
    assert virtual_rank_environment(len(devices), root=machine({})) == expected
    with pytest.raises(ConfigError, match=f"{len(devices) + 1} workers, but sees {len(devices)}"):
        virtual_rank_environment(len(devices) + 1, root=machine({}))


def test_virtual_ranks_are_limited_by_the_driver_except_under_mig(driver, monkeypatch):
    root = driver("print('device 0000:01:00.0')")
    assert virtual_rank_environment(1, root=root) == [{"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": "0"}]
    with pytest.raises(ConfigError, match="2 workers, but sees 1"):
        virtual_rank_environment(2, root=root)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b")
    assert virtual_rank_environment(2, root=root)[1]["CUDA_VISIBLE_DEVICES"] == "MIG-b"


def test_virtual_ranks_narrow_hips_variable_too(machine, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,5")
    assert virtual_rank_environment(2, root=machine({}))[1]["HIP_VISIBLE_DEVICES"] == "5"


@pytest.mark.parametrize(
    ("files", "kills"),
    [
        ({}, 0),
        ({"sys/fs/cgroup/pod/job/memory.events": "oom 9\noom_kill 2\n"}, 2),
        (
            {
                "sys/fs/cgroup/pod/memory.events": "oom_kill 3\n",
                "sys/fs/cgroup/memory.events": "oom_kill 8\n",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/docker/a\n0::/\n",
                "proc/self/mountinfo": "1 0 0:1 /docker/a /cg/memory rw - cgroup cgroup rw,memory\n",
                "cg/memory/memory.oom_control": "oom_kill_disable 0\noom_kill 4\n",
            },
            4,
        ),
    ],
)
def test_oom_kills_come_from_the_nearest_memory_cgroup(machine, files, kills):
    assert oom_kills(str(machine(V2 | {"proc/self/cgroup": "0::/pod/job\n"} | files))) == kills


def test_auto_says_how_it_chose(lab, machine, driver):
    root = machine(V2 | {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "300000 100000"})
    workers, how = choose_workers(root)
    assert workers == 3 and "no GPU (CUDA_VISIBLE_DEVICES is not set)" in how and "cgroup's quota" in how
    assert choose_workers(driver("print('device a\\ndevice b')")) == (2, "one for each visible GPU")
    agent = lab.spawn("taskset", "-c", "0", ELAUNCH, "--nproc-per-node=Auto", "--no-python", "true")
    assert agent.wait() == 0 and "--nproc-per-node auto chose 1 worker: " in agent.stderr
