"""Real etcd servers on loopback."""

import json
import shutil
import subprocess
import urllib.request

from tests.support.waiting import free_port, wait_until


class EtcdMember:
    def __init__(self, folder, name, host="127.0.0.1", scheme="http", flags=(), ssl_context=None):
        self.folder, self.name, self.flags, self.ssl_context = folder, name, list(flags), ssl_context
        self.endpoint = f"{host}:{free_port()}"
        self.url = f"{scheme}://{self.endpoint}"
        self.peer_url = f"http://127.0.0.1:{free_port()}"
        self.cluster = f"{name}={self.peer_url}"
        self.process = None

    def start(self):
        program = shutil.which("etcd")
        assert program, "etcd is not on PATH; run the tests through bin/test"
        command = [
            *("setpriv", "--pdeathsig=KILL", program, f"--name={self.name}"),
            f"--data-dir={self.folder / self.name}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={self.peer_url}",
            f"--initial-advertise-peer-urls={self.peer_url}",
            f"--initial-cluster={self.cluster}",
            *self.flags,
        ]
        with open(self.folder / f"{self.name}.log", "ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def post(self, path, **body):
        request = urllib.request.Request(f"{self.url}/v3/{path}", json.dumps(body).encode())
        with urllib.request.urlopen(request, timeout=5, context=self.ssl_context) as reply:
            return json.load(reply)

    def status(self):
        try:
            return self.post("maintenance/status")
        except OSError:
            return {}

    def is_leader(self):
        status = self.status()
        return "leader" in status and status["leader"] == status["header"]["member_id"]

    def compact(self):
        """Up to a write of its own, so that no watch can resume."""
        revision = self.post("kv/put", key="eA==")["header"]["revision"]
        self.post("kv/compaction", revision=revision, physical=True)

    def kill(self):
        self.process.kill()
        self.process.wait()


class EtcdCluster:
    """A context manager. `endpoint` lists every member, as --rdzv-endpoint takes it."""

    def __init__(self, folder, size=1, **options):
        self.members = [EtcdMember(folder, f"member{index}", **options) for index in range(size)]
        cluster = ",".join(member.cluster for member in self.members)
        for member in self.members:
            member.cluster = cluster
        self.endpoint = ",".join(member.endpoint for member in self.members)

    def start(self):
        for member in self.members:
            member.start()
        wait_until(lambda: all("leader" in member.status() for member in self.members), "etcd's leader")

    def leader(self):
        return wait_until(lambda: next(filter(EtcdMember.is_leader, self.members), None), "etcd's leader")

    def kill(self):
        for member in self.members:
            if member.process:
                member.kill()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
