"""RPC in jobs that the launcher runs."""

import os
import re

import pytest

from tests.support.agents import ELAUNCH, ROOT, embedded_flags
from tests.support.network import Network

RING = """
from elaunch import rpc
for _ in range(2):
    rpc.init_rpc(f"worker{RANK}")
    neighbour = rpc.rpc_sync((RANK + 1) % WORLD, rpc.get_worker_info).name
    key = rpc.backend.startup.require_key().hex()
    rpc.shutdown()
tell("done", neighbour=neighbour, key=key)
"""


@pytest.mark.slow
def test_one_node_needs_no_set_up_and_each_round_has_its_own_key(lab):
    script = lab.script(RING + "while not ROUND:\n    time.sleep(60) if RANK else sys.exit(1)")
    agent = lab.run("--nproc-per-node=4", "--max-restarts=1", script)
    assert [line["neighbour"] for line in agent.told("done", round=1)] == [f"worker{n}" for n in (1, 2, 3, 0)]
    assert len({line["key"] for line in agent.told("done")}) == 2


@pytest.mark.slow
@pytest.mark.parametrize("has_secret", [True, False])
def test_two_nodes_need_the_secret(lab, has_secret):
    env = {"ELAUNCH_LINK_TCP_ONLY": "1"} | ({"ELAUNCH_TOKEN": "ours"} if has_secret else {})
    arguments = ["--nnodes=2", "--nproc-per-node=2", *embedded_flags(), lab.script(RING)]
    agents = [lab.start(*arguments, env=env) for _ in range(2)]
    assert [agent.wait() == 0 for agent in agents] == [has_secret] * 2, agents
    if has_secret:
        assert sum(len(agent.told("done")) for agent in agents) == 4
    else:
        assert "there is none. Set ELAUNCH_TOKEN" in agents[0].stderr + agents[1].stderr


@pytest.mark.slow
def test_the_parameter_server_example_converges(lab):
    agent = lab.run("--nproc-per-node=4", ROOT / "examples/parameter_server.py")
    assert float(re.search(r"100 updates from 3 trainers, largest error (\S+)", agent.stdout)[1]) < 1e-6


@pytest.mark.slow
def test_the_actor_and_learner_example_ends_the_same_with_a_crash(lab):
    command = ["--nproc-per-node=2", "--max-restarts=1", ROOT / "examples/actor_learner.py"]
    smooth = lab.run(*command, "smooth.npz").stdout.splitlines()
    crashed = lab.run(*command, "crashed.npz", "--crash-at=30").stdout.splitlines()
    assert smooth[-1].startswith("arm 2 is best")
    assert crashed == ["learning from step 0", "learning from step 30", smooth[-1]]


PROGRAMS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/rpc.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("number", range(len(PROGRAMS)))
def test_the_manuals_programs_print_what_it_says(lab, number):
    promised = re.findall(r"print\(.*\)  # (.*)", PROGRAMS[number])
    agent = lab.run("--nproc-per-node=2", lab.script(PROGRAMS[number], prelude=""))
    assert promised and agent.stdout.splitlines() == promised


ACROSS_HOSTS = """
import numpy as np
from elaunch import rpc
rpc.init_rpc(f"worker{RANK}")
mesh = rpc.runtime.current.agent.mesh
sums = [float(rpc.rpc_sync(peer, np.sum, (np.ones(1 << 19),))) for peer in range(WORLD)]
nearby = [peer for peer in range(WORLD) if mesh.card.shares_network(mesh.pinned(peer))]
rpc.wait_all_workers()
tell("linked", sums=sums, nearby=nearby, encrypted=mesh.card.encrypted)
wait_for("cut")
try:
    rpc.rpc_sync((RANK + 2) % WORLD, time.sleep, (600,), timeout=0)
except rpc.WorkerLost as error:
    rpc.shutdown()
    tell("lost", error=str(error))
"""


@(pytest.mark.optin if os.geteuid() else lambda test: test)  # network namespaces need root
def test_hosts_talk_encrypted_and_a_cut_cable_fails_their_calls(lab):
    with Network(["a", "b"]) as network:
        arguments = ["--nnodes=2", "--nproc-per-node=2", *embedded_flags(network.address["a"])]
        arguments.append("--rdzv-conf=lease_ttl=120")  # or the agents may kill the workers first
        command = [ELAUNCH, *arguments, lab.script(ACROSS_HOSTS)]
        env = {"ELAUNCH_TOKEN": "ours", "ELAUNCH_LINK_TIMEOUT": "3"}
        agents = [lab.spawn(*network.on(host), *command, env=env) for host in "ab"]
        for line in (line for agent in agents for line in agent.wait_told("linked", 2)):
            first = line["rank"] // 2 * 2
            assert (
                line["sums"] == [1 << 19] * 4 and line["nearby"] == [first, first + 1] and line["encrypted"]
            )
        network.cut("a", "b")
        lab.touch("cut")
        for line in (line for agent in agents for line in agent.wait_told("lost", 2)):
            assert f"Worker worker{(line['rank'] + 2) % 4}" in line["error"]
