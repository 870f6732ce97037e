"""Kubernetes' real API server and controllers, on the loopback of the suite's own network namespace."""

import contextlib
import http.client
import json
import os
import ssl
import subprocess
import uuid
from pathlib import Path

import trustme

from tests.support.etcd import EtcdCluster
from tests.support.network import ip
from tests.support.waiting import wait_until

NAME = "kubernetes.default.svc"
CONTROLLERS = (
    "job,deployment,replicaset,endpointslice,serviceaccount,nodelifecycle,taint-eviction-controller,podgc"
)


class Refused(Exception):
    def __init__(self, status, body):
        super().__init__(status, body)
        self.status = status


class ControlPlane:
    def __init__(self, folder):
        assert "ELAUNCH_TEST_KUBERNETES" in os.environ, "run this through bin/test-kubernetes"
        self.folder, self._programs = folder, Path(os.environ["ELAUNCH_TEST_KUBERNETES"])
        self.ca_file, self._token, self._config = folder / "ca.crt", uuid.uuid4().hex, folder / "kubeconfig"

    def __enter__(self):
        ip("link set lo up")
        self._write_credentials()
        self._tls = ssl.create_default_context(cafile=self.ca_file)
        with contextlib.ExitStack() as self._undo:
            etcd = self._undo.enter_context(EtcdCluster(self.folder, flags=["--unsafe-no-fsync"]))
            self._start(
                "kube-apiserver",
                f"--etcd-servers={etcd.members[0].url}",
                *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--secure-port=443"),
                *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24"),
                *("--tls-cert-file=server.crt", "--tls-private-key-file=server.key"),
                *("--token-auth-file=tokens", "--authorization-mode=RBAC"),
                f"--service-account-issuer=https://{NAME}",
                *("--service-account-key-file=server.key", "--service-account-signing-key-file=server.key"),
            )
            wait_until(lambda: self.has("/readyz"), (self.folder / "kube-apiserver.log").read_text, 120)
            self._start(
                "kube-controller-manager",
                *(f"--kubeconfig={self._config}", f"--controllers={CONTROLLERS}"),
                *("--secure-port=0", "--leader-elect=false", "--node-monitor-grace-period=20s"),
            )
            wait_until(
                lambda: self.has("/api/v1/namespaces/default/serviceaccounts/default"),
                (self.folder / "kube-controller-manager.log").read_text,
                120,
            )
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def call(self, method, path, body=None):
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        connection = http.client.HTTPSConnection("127.0.0.1", timeout=60, context=self._tls)
        with contextlib.closing(connection):
            connection.request(method, path, body and json.dumps(body), headers)
            reply = connection.getresponse()
            data = reply.read()
        if reply.status >= 300:
            raise Refused(reply.status, data)
        return json.loads(data) if data.startswith(b"{") else data

    def has(self, path):
        with contextlib.suppress(OSError, Refused):
            return self.call("GET", path)

    def kubectl(self, *arguments, text=None):
        command = [self._programs / "kubectl", f"--kubeconfig={self._config}", f"--cache-dir={self.folder}"]
        subprocess.run([*command, *arguments], input=text, text=True, check=True, timeout=120)

    def _write_credentials(self):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        server = authority.issue_cert("127.0.0.1", NAME)
        server.cert_chain_pems[0].write_to_path(self.folder / "server.crt")
        server.private_key_pem.write_to_path(self.folder / "server.key")
        (self.folder / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        cluster = {"server": "https://127.0.0.1", "certificate-authority": str(self.ca_file)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._config.write_text(json.dumps(config))

    def _start(self, name, *flags):
        with open(self.folder / f"{name}.log", "wb") as log:
            process = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", self._programs / name, *flags],
                cwd=self.folder,
                env={"PATH": os.environ["PATH"]},
                stdout=log,
                stderr=log,
            )
        self._undo.callback(process.wait)
        self._undo.callback(process.kill)
