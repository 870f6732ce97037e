"""A failed worker may outlast --shutdown-timeout while it works on its files, as under plain Python."""

import os
import re
import signal
import textwrap

import pytest

from tests.support.left_running import SLOW_UPLOAD

pytestmark = pytest.mark.slow

FAILS = """
import subprocess, threading
def steps(count=40):
    for step in range(count):
        yield step
        time.sleep(0.1)
def work():
{}
    open("finished", "w").close()
if ROUND:
    tell("again", finished=os.path.exists("finished"))
elif RANK:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    open("deaf", "w").close()
    wait_for("never")
else:
    WORLD == 1 or wait_for("deaf")
    threading.Thread(target=work).start()
    raise ValueError("bad batch")
"""
WRITERS = {
    "one file, with a progress bar": """
    with open("weights", "wb", buffering=0) as file:
        for step in steps(): file.write(b"x"); print(step)""",
    "many files in memory": """
    for step in steps():
        with open(os.memfd_create("shard"), "w") as file: file.write("x")""",
    "an upload that only reads": """
    with open(sys.executable, "rb", buffering=0) as file:
        for step in steps(): file.read(1)""",
    "an upload from memory": textwrap.indent(SLOW_UPLOAD, "    "),
    "one slow close, as on a network file system": """
    import socket, struct
    peer = socket.create_server(("127.0.0.1", 0))
    link = socket.create_connection(peer.getsockname())
    link.send(bytes(2**26), socket.MSG_DONTWAIT)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 5))
    link.close()""",
    "a child process": """
    subprocess.run("for i in $(seq 40); do echo $i >> copy; sleep 0.1; done", shell=True)""",
}


@pytest.mark.parametrize("case", WRITERS)
def test_the_next_round_waits_for_a_thread_that_still_writes(lab, case):
    script = lab.script(FAILS.format(WRITERS[case]))
    agent = lab.run("--nproc-per-node=2", "--max-restarts=1", "--shutdown-timeout=1.5", script)
    assert [worker["finished"] for worker in agent.told("again")] == [True, True]
    assert re.search(r"(?s)killing rank 1 with SIGKILL.*failed rank 0 to finish writing", agent.stderr)


@pytest.mark.parametrize("step", ["pass", "print(step)", "link.send(b'alive')"])
def test_a_thread_that_only_loops_prints_or_sends_heartbeats_gets_no_more_time(lab, step):
    link = "import socket; peer = socket.create_server(('127.0.0.1', 0)); "
    link += "link = socket.create_connection(peer.getsockname())"
    script = lab.script(FAILS.format(f"    {link}\n    for step in steps(150): {step}"))
    agent = lab.run("--shutdown-timeout=1", script, status=1)
    assert "finish writing" not in agent.stderr and not os.path.exists(lab.folder / "finished")


ENDLESS = FAILS.format("    for step in steps(10**6): print(step, file=open('log', 'a'))")


def test_one_that_writes_for_ever_is_killed_and_its_exception_is_the_cause(lab):
    agent = lab.run("--shutdown-timeout=1", lab.script(ENDLESS), status=1)
    assert re.search(r"(?s)waiting up to 20 s.*killing rank 0.*ValueError: bad batch", agent.stderr)


def test_a_node_that_must_leave_does_not_wait_for_it(lab):
    agent = lab.start("--shutdown-timeout=2", lab.script("signal.signal(15, signal.SIG_IGN)" + ENDLESS))
    agent.wait_said("finish writing")
    agent.signal(signal.SIGTERM)
    assert agent.wait(timeout_s=25) == 143
