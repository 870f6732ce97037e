"""Stands in for the scheduler, the kubelets and the DNS of one Kubernetes namespace.

Each pod gets a node of its own. Its command runs as pid 1 of a local process namespace, with its own address and host
name. Volumes are folders, whose paths replace the mount points in the command. There are no images, cgroups or users.
"""

import base64
import contextlib
import re
import signal
import time
from datetime import UTC, datetime

import psutil

from tests.clusters import control_plane
from tests.support.agents import ELAUNCH
from tests.support.waiting import wait_until

ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
HEARTBEAT_S, SYNC_S, HOSTS_BYTES = 4, 0.5, 4096
# The mounts are private to the pod. Without a DNS server, a name that is not in `hosts` does not exist.
ENTER = f"""
    mount --bind "$1/hosts" /etc/hosts && mount --bind "$1/nsswitch.conf" /etc/nsswitch.conf && hostname "$2" &&
    mount -t tmpfs run /var/run && mkdir -p {ACCOUNT} && mount --bind "$3" {ACCOUNT} && shift 3 && exec "$@"
"""


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class Pod:
    """A pod as its node knows it."""

    def __init__(self, record, node, host):
        self.record, self.node, self.host = record, node, host
        self.name, self.app = record["metadata"]["name"], record["metadata"]["labels"]["app"]
        self.index = int(record["metadata"]["labels"].get("batch.kubernetes.io/job-completion-index", -1))
        self.agent = self.kill_at = self.status = self.forced_end = None
        self.has_kubelet = True

    def __repr__(self):
        return f"pod {self.name} (reported {self.status}): {self.agent}"

    def signal(self, signum):
        """Signals the container's pid 1. The kernel ends its other processes with it."""
        if self.agent.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                for first in psutil.Process(self.agent.pid).children():
                    first.send_signal(signum)


class Kubelets:
    def __init__(self, plane, namespace, lab, network):
        self.plane, self.namespace, self.lab, self.network = plane, namespace, lab, network
        self.path, self.pods = f"/api/v1/namespaces/{namespace}", []
        self.holds_back = lambda pod: False  # Such a pod stays pending, as on a full cluster.
        self._free_hosts, self._beat_at, self._synced_at = iter(network.address), 0, 0
        (lab.folder / "nsswitch.conf").write_text("hosts: files\npasswd: files\ngroup: files\n")
        (lab.folder / "hosts").touch()

    def wait(self, condition, what, timeout_s=120):
        """The kubelets work only while a test waits."""
        return wait_until(lambda: self._sync() or condition(), what, timeout_s)

    def end(self, pod, code, reason):
        """Kills the container, and reports what the container runtime would."""
        pod.forced_end = code, reason
        pod.signal(signal.SIGKILL)

    def power_off(self, pod):
        pod.has_kubelet = False
        self.network.unplug(pod.host)
        pod.signal(signal.SIGKILL)

    def close(self):
        for pod in self.pods:
            self.plane.call("DELETE", f"/api/v1/nodes/{pod.node}")

    def _sync(self):
        if time.monotonic() < self._synced_at + SYNC_S:
            return
        records = {each["metadata"]["name"]: each for each in self._list(f"{self.path}/pods")}
        self._publish_names()
        for name in sorted(records.keys() - {pod.name for pod in self.pods}):
            if "deletionTimestamp" not in records[name]["metadata"]:
                self.pods.append(Pod(records[name], f"{self.namespace}-{name}", next(self._free_hosts)))
                self._add_node(self.pods[-1].node)
        beats = time.monotonic() > self._beat_at + HEARTBEAT_S
        for pod in self.pods:
            pod.record = records.get(pod.name, pod.record)
            if pod.has_kubelet:
                if beats:
                    self._report_ready(pod.node)
                if pod.name in records:
                    self._tend(pod)
        self._synced_at = time.monotonic()
        self._beat_at = self._synced_at if beats else self._beat_at

    def _tend(self, pod):
        metadata = pod.record["metadata"]
        deleted = "deletionTimestamp" in metadata
        if not pod.agent:
            if not deleted and not self.holds_back(pod):
                self._start(pod)
        elif pod.status is None and (code := pod.agent.process.poll()) is not None:
            self._report_end(pod, *pod.forced_end or (code if code >= 0 else 128 - code, "Exited"))
        elif deleted and pod.status is not None:
            self._call_on(pod, "DELETE", "", {"gracePeriodSeconds": 0})
        elif deleted and not pod.kill_at:
            pod.kill_at = time.monotonic() + metadata["deletionGracePeriodSeconds"]
            pod.signal(signal.SIGTERM)
        elif deleted and time.monotonic() > pod.kill_at:
            self.end(pod, 137, "Error")

    def _start(self, pod):
        spec, folder = pod.record["spec"], self.lab.folder
        (container,) = spec["containers"]
        binding = {"metadata": {"name": pod.name}, "target": {"name": pod.node}}
        self.plane.call("POST", f"{self.path}/pods/{pod.name}/binding", binding)
        volumes = {volume["name"]: self._volume(pod, volume) for volume in spec["volumes"]}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        command = [*container.get("command", [ELAUNCH]), *container.get("args", [])]
        for point in mounts.keys() - {ACCOUNT}:
            command = [word.replace(f"={point}/", f"={mounts[point]}/") for word in command]
        env = {each["name"]: self._value(pod, each) for each in container.get("env", ())}
        # The API server is on the suite's loopback, so a pod that needs it stays in that network.
        network = self.network.on(pod.host) if spec["serviceAccountName"] == "default" else []
        pod.agent = self.lab.spawn(
            *network,
            *("unshare", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"),
            *("sh", "-c", ENTER, "sh", folder, spec.get("hostname", pod.name), mounts[ACCOUNT], *command),
            env=env | {"GLOO_SOCKET_IFNAME": "eth0", "XDG_CACHE_HOME": str(folder / pod.name / "cache")},
        )
        address = self.network.address[pod.host]
        self._report(pod, "Running", {"running": {"startedAt": now()}}, podIP=address)

    def _volume(self, pod, volume):
        claim = volume.get("persistentVolumeClaim")
        folder = self.lab.folder / (claim["claimName"] if claim else f"{pod.name}/{volume['name']}")
        folder.mkdir(parents=True, exist_ok=True)
        if secret := volume.get("secret"):
            found = self.plane.call("GET", f"{self.path}/secrets/{secret['secretName']}")
            for name, value in found["data"].items():
                (folder / name).write_bytes(base64.b64decode(value))
                (folder / name).chmod(secret["defaultMode"])
        elif "projected" in volume:
            account = f"{self.path}/serviceaccounts/{pod.record['spec']['serviceAccountName']}"
            issued = self.plane.call("POST", f"{account}/token", {"spec": {}})
            (folder / "token").write_text(issued["status"]["token"])
            (folder / "namespace").write_text(self.namespace)
            (folder / "ca.crt").write_bytes(self.plane.ca_file.read_bytes())
        return folder

    def _value(self, pod, variable):
        if "value" in variable:
            return variable["value"]
        path = variable["valueFrom"]["fieldRef"]["fieldPath"]
        part, field, key = re.fullmatch(r"(\w+)\.(\w+)(?:\['(.+)'\])?", path).groups()
        return pod.record[part][field][key] if key else pod.record[part][field]

    def _report_end(self, pod, code, reason):
        self.network.unplug(pod.host)  # A pod's address goes with it, so calls to it meet silence.
        pod.status = code
        state = {"terminated": {"exitCode": code, "reason": reason, "finishedAt": now()}}
        self._report(pod, "Failed" if code else "Succeeded", state)

    def _report(self, pod, phase, state, **more):
        (container,) = pod.record["spec"]["containers"]
        ready = phase == "Running"
        entry = {"name": container["name"], "image": container["image"], "ready": ready, "state": state}
        status = {
            "phase": phase,
            "conditions": [{"type": "Ready", "status": str(ready), "lastTransitionTime": now()}],
            "containerStatuses": [entry],
        }
        self._call_on(pod, "PATCH", "/status", {"status": status | more})

    def _call_on(self, pod, method, part, body):
        try:
            self.plane.call(method, f"{self.path}/pods/{pod.name}{part}", body)
        except control_plane.Refused as error:
            if error.status != 404:  # The pod may just have been removed.
                raise

    def _add_node(self, name):
        self.plane.call("POST", "/api/v1/nodes", {"metadata": {"name": name}})
        self._report_ready(name)

    def _report_ready(self, node):
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now()}
        self.plane.call("PATCH", f"/api/v1/nodes/{node}/status", {"status": {"conditions": [ready]}})

    def _publish_names(self):
        """Names what the real controller has put behind each Service. A Service's own name leads to its pod."""
        lines = [f"127.0.0.1 localhost {control_plane.NAME}"]
        for each in self._list(f"/apis/discovery.k8s.io/v1/namespaces/{self.namespace}/endpointslices"):
            service = each["metadata"]["labels"]["kubernetes.io/service-name"]
            for endpoint in each["endpoints"] or ():
                if endpoint["conditions"]["ready"]:
                    name = ".".join(filter(None, [endpoint.get("hostname"), service]))
                    lines.append(f"{endpoint['addresses'][0]} {name}")
        # The file is mounted and being read, so it is neither replaced nor truncated.
        with open(self.lab.folder / "hosts", "r+b", buffering=0) as hosts:
            hosts.write("\n".join(lines).ljust(HOSTS_BYTES, "\n").encode())

    def _list(self, path):
        return self.plane.call("GET", path)["items"]
