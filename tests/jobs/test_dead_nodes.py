"""Real agents that are killed on a host that stays up. The lease is far longer than the tests' patience."""

import signal

import psutil
import pytest

from tests.support.agents import ELAUNCH, UNTIL_DONE, etcd_flags
from tests.support.waiting import wait_until


def wait_until_linked(lab, agents, rendezvous):
    """With up to 17 nodes, each but the first has a link to the first, and one from it."""
    for agent in agents:
        agent.wait_told("up")
    ports = {
        c.laddr.port for a in agents for c in psutil.Process(a.pid).net_connections() if c.status == "LISTEN"
    }

    def links():
        connections = (c for agent in agents for c in psutil.Process(agent.pid).net_connections())
        return sum(c.status == "ESTABLISHED" and c.laddr.port in ports for c in connections)

    wait_until(lambda: links() >= 2 * (len(agents) - 1), "the links")
    # Their handshakes began earlier than these, which go to every agent.
    assert lab.spawn(f"{ELAUNCH}ctl", "status", *rendezvous).wait() == 0


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 2], ids=["the lead", "another"])
def test_survivors_do_not_wait_for_the_lease(lab, etcd, victim):
    rendezvous = etcd_flags(etcd)
    flags = ["--nnodes=1:3", "--rdzv-conf=lease_ttl=600,quiet_window=60", *rendezvous, lab.script(UNTIL_DONE)]
    agents = [lab.start(*flags)]
    agents[0].wait_said("waiting: 1 of")
    agents += [lab.start(*flags) for _ in range(2)]
    wait_until_linked(lab, agents, rendezvous)
    agents.pop(victim).signal_node(signal.SIGKILL)
    assert [agent.wait_told("up", world=2)[0]["restarts"] for agent in agents] == [0, 0]
    lab.touch("done")
    assert [agent.wait() for agent in agents] == [0, 0]
