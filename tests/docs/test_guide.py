"""The guide's commands, in its order. Only its addresses and the number of workers are changed."""

import http.server
import json
import re
import shutil
import sys
import threading
from pathlib import Path

import pytest

from tests.support.agents import ROOT
from tests.support.waiting import free_port, wait_until

GUIDE = (ROOT / "docs/start/long-run.md").read_text()
COMMANDS = re.findall(r"^```sh\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE)
DIFF = re.search(r"^```diff\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE)[1].splitlines()
PLAIN = "\n".join(line[1:] for line in DIFF if not line.startswith("+"))
WITH_CHECKPOINTS = "\n".join(line[1:] for line in DIFF if not line.startswith("-"))


@pytest.fixture
def chat():
    class Webhook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Webhook) as server:
        server.messages = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_guide_leads_to_a_job_that_outlives_a_typo(lab, ctl, chat):
    changes = {"10.0.0.": "127.0.0.", ":2379": f":{free_port()}", ":2380": f":{free_port()}"}
    changes["--nproc-per-node 2"] = "--nproc-per-node 1"
    lab.env |= {"SHARED": str(lab.folder), "WEBHOOK_URL": f"http://127.0.0.1:{chat.server_port}"}
    lab.env["PATH"] = f"{Path(sys.executable).parent}:{lab.env['PATH']}"

    def start(command, **variables):
        for old, new in changes.items():
            command = command.replace(old, new)
        return lab.spawn("bash", "-c", command, env=variables)

    def run(command):
        process = start(command)
        assert process.wait() == 0, process
        return process.stdout

    first_launch, make_secret, etcd, launch, status, restart, resume, stop, report = COMMANDS
    lab.script(PLAIN, "train.py", prelude="")
    assert "rank 0, step 100: loss" in run(first_launch)

    lab.script(WITH_CHECKPOINTS, "train.py", prelude="")
    shutil.copy(ROOT / "examples/notify.py", lab.folder)
    run(make_secret)
    for number, name in enumerate("abc", 1):
        start(etcd, NAME=name, IP=f"127.0.0.{number}")
    nodes = [start(launch), start(launch)]
    wait_until(lambda: all("step 100:" in node.stdout for node in nodes), lambda: nodes, 90)
    ctl.status(until=lambda status: (status["checkpoint"] or {}).get("copies") == 2)
    assert "2 workers on 2 nodes" in run(status)

    lab.script(f"impor json\n{WITH_CHECKPOINTS}", "train.py", prelude="")
    run(restart)
    wait_until(lambda: any(re.search("held.*SyntaxError", text) for text in chat.messages), lambda: nodes, 90)
    lab.script(WITH_CHECKPOINTS, "train.py", prelude="")
    lines = [node.stdout.count("\n") for node in nodes]
    run(resume)
    for node, before in zip(nodes, lines, strict=True):
        wait_until(lambda node=node, before=before: node.stdout.count("\n") > before, lambda: nodes, 90)
        logged = [int(step) for step in re.findall(r"step (\d+):", node.stdout)]
        assert logged == list(range(100, logged[-1] + 1, 100))

    run(stop)
    assert [node.wait() for node in nodes] == [143, 143]
    assert list(lab.folder.glob("run7/step-*/rank-0.safetensors"))
    assert "SyntaxError" in run(report)
