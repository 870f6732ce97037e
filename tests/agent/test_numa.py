import os
import shutil

import pytest

from elaunch.agent.hardware import gpus
from elaunch.agent.hardware.numa import AffinityMode, NumaOptions, cpu_sets
from elaunch.errors import ConfigError


def cores(*numbers):
    return {cpu for core in numbers for cpu in (core, core + 16)}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """2 sockets of 2 nodes of 2 caches of 2 cores; core N is CPUs N and N + 16. Node 4 has only memory."""

    def write(name, text):
        (tmp_path / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "sys" / name).write_text(f"{text}\n")

    def build(gpu_nodes=(), allowed=range(32)):
        write("devices/system/node/node4/cpulist", "")
        for first in range(0, 16, 4):
            write(
                f"devices/system/node/node{first // 4}/cpulist",
                f"{first}-{first + 3},{first + 16}-{first + 19}",
            )
        for cpu in range(32):
            folder, core, pair = f"devices/system/cpu/cpu{cpu}", cpu % 16, cpu % 16 // 2 * 2
            write(f"{folder}/topology/physical_package_id", core // 8)
            write(f"{folder}/topology/thread_siblings_list", f"{core},{core + 16}")
            for index, level, shared in ((0, 1, cpu), (1, 3, f"{pair}-{pair + 1},{pair + 16}-{pair + 17}")):
                write(f"{folder}/cache/index{index}/type", "Unified")
                write(f"{folder}/cache/index{index}/level", level)
                write(f"{folder}/cache/index{index}/shared_cpu_list", shared)
        addresses = [f"0000:{index:02x}:00.0" for index in range(len(gpu_nodes))]
        for address, node in zip(addresses, gpu_nodes, strict=True):
            write(f"bus/pci/devices/{address}/numa_node", node)
        monkeypatch.setattr(gpus, "visible_gpus", lambda root: addresses)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
        return tmp_path

    return build


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("node", [cores(12, 13, 14, 15), cores(0, 1, 2, 3), cores(0, 1, 2, 3), cores(0, 1, 2, 3)]),
        ("socket", [cores(*range(8, 16)), cores(*range(8)), cores(*range(8)), cores(*range(8))]),
        ("exclusive", [cores(12, 13, 14, 15), cores(0, 1), cores(2), cores(3)]),
        ("Core_Complex", [cores(12, 13), cores(0, 1), cores(2, 3), cores(0, 1)]),
    ],
)
def test_workers_go_near_their_gpus(machine, mode, expected):
    root = machine(gpu_nodes=[3, 0, -1, 0])
    assert cpu_sets(mode, 4, root=root) == expected
    assert cpu_sets(mode, 2, root=root) == expected[:2]


def test_more_workers_than_gpus_still_get_exclusive_cores(machine):
    assert cpu_sets("exclusive", 3, root=machine([1, 2])) == [cores(4, 5), cores(8, 9, 10, 11), cores(6, 7)]


def test_affinity_limits_the_sets_and_larger_complexes_go_first(machine):
    root = machine([0, 0], allowed={1, 2, 3, 19, 8})
    assert cpu_sets("core-complex", 2, root=root) == [{2, 3, 19}, {1}]
    assert cpu_sets("socket", 1, root=root) == [{1, 2, 3, 19}]


def test_without_gpus_workers_spread_over_the_usable_nodes(machine):
    root = machine(allowed=cores(*range(4, 12)))
    assert cpu_sets("exclusive", 4, root=root) == [cores(4, 5), cores(6, 7), cores(8, 9), cores(10, 11)]


def test_kernel_without_numa_is_one_node(machine):
    root = machine()
    shutil.rmtree(root / "sys/devices/system/node")
    assert cpu_sets("exclusive", 2, root=root) == [cores(*range(8)), cores(*range(8, 16))]


def test_impossible_bindings_say_why(machine):
    root = machine([0, 0], allowed=cores(0))
    with pytest.raises(ConfigError, match=r"needs 2 physical cores on NUMA node 0, .* may use 1"):
        cpu_sets("exclusive", 2, root=root)
    with pytest.raises(ConfigError, match="on NUMA node 2, where this process may use no CPU"):
        cpu_sets("node", 1, root=machine([2], allowed=cores(0)))
    shutil.rmtree(root / "sys/bus")
    with pytest.raises(ConfigError, match=r"cannot read .*numa_node"):
        cpu_sets("node", 1, root=root)


@pytest.mark.parametrize("mode", AffinityMode)
def test_this_machine(mode):
    (cpus,) = cpu_sets(mode, 1)
    assert cpus and cpus <= os.sched_getaffinity(0)


def test_options():
    assert NumaOptions("core-complex").affinity_mode is AffinityMode.CORE_COMPLEX
    with pytest.raises(ConfigError, match="use node, socket, exclusive, core-complex"):
        NumaOptions("nearest")
