"""What those without the job's secret can read of it, on the network and in etcd."""

import sys

import pytest

from tests.support.agents import ELAUNCH, etcd_flags
from tests.support.network import Network

SECRET = {"ELAUNCH_TOKEN": "a secret of this test"}
RECORDER = """
import os, socket, sys
sock = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
sock.bind(("eth0", 3))
print("recording", file=sys.stderr, flush=True)
while True:
    os.write(1, sock.recv(2**17))
"""
SCRIPT = """
from elaunch.store import connect
store = connect()
store.set(f"key-{RANK}", "private-value")
store.get(f"key-{1 - RANK}")
print("private-output", flush=True)
tell("up")
wait_for("fail")
if RANK:
    raise ValueError("private-error")
wait_for("never")
"""


@pytest.mark.slow
@pytest.mark.parametrize("secret", [SECRET, {}], ids=["secret", "open"])
def test_with_a_secret_the_cable_carries_nothing_readable(lab, secret):
    with Network(["a", "b"]) as network:
        recorder = lab.spawn(*network.on("a"), sys.executable, "-c", RECORDER)
        recorder.wait_said("recording")
        flags, script = [f"--master-addr={network.address['a']}", "--nnodes=2"], lab.script(SCRIPT)
        nodes = [
            lab.spawn(*network.on(host), ELAUNCH, *flags, f"--node-rank={rank}", script, env=secret)
            for rank, host in enumerate("ab")
        ]
        for node in nodes:
            node.wait_told("up")
        if secret:
            logs = lab.spawn(*network.on("a"), f"{ELAUNCH}ctl", "logs", "--rank=1")
            assert logs.wait() == 0 and "private-output" in logs.stdout, logs
        lab.touch("fail")
        assert [node.wait() for node in nodes] == [1, 1] and "private-error" in nodes[0].stderr
        recorder.process.kill()
        recorder.wait()
    assert "elaunch-store" in recorder.stdout and "private-output" not in recorder.stdout
    assert ["private-value" in recorder.stdout, "private-error" in recorder.stdout] == [not secret] * 2


def test_etcd_shows_a_failure_only_to_those_with_the_secret(lab, ctl, etcd):
    flags = etcd_flags(etcd)
    script = lab.script("raise ValueError('hidden' + '-from \"etcd\\\\ é')")
    agent = lab.start(*flags, "--hold-on-failure=10m", script, env=SECRET)
    agent.wait_said("hidden-from")
    elsewhere = ctl.host("elsewhere")
    ctl.status(*flags, env=elsewhere | SECRET, until=lambda status: status["standby"])
    assert 'hidden-from "etcd\\ é' in ctl("status", *flags, env=elsewhere | SECRET).stdout
    assert "hidden without the job's secret" in ctl("status", *flags, env=elsewhere).stdout
    stored = repr(etcd.members[0].values())
    assert '"detail":"encrypt1' in stored and "hidden-from" not in stored
    ctl("stop")
    agent.wait()
