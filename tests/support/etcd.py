"""Real etcd servers on loopback."""

import base64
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

    def has_leader(self):
        return self._gauge("etcd_server_has_leader")

    def is_leader(self):
        return self._gauge("etcd_server_is_leader")

    def _gauge(self, name):
        """Unlike the status call of etcd 3.5, the metrics need no token."""
        try:
            with urllib.request.urlopen(f"{self.url}/metrics", timeout=5, context=self.ssl_context) as reply:
                return f"\n{name} 1\n" in reply.read().decode()
        except OSError:
            return False

    def values(self):
        found = self.post("kv/range", key="AA==", range_end="AA==")
        return [base64.b64decode(entry.get("value", "")) for entry in found.get("kvs", ())]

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
        wait_until(lambda: all(member.has_leader() for member in self.members), "etcd's leader")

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
