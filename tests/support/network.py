"""Hosts in network namespaces on one bridge, with real partitions. Needs root and iproute2."""

import subprocess
import uuid


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, timeout=30)


class Network:
    """Nothing is routed out: the bridge has a namespace of its own."""

    def __init__(self, hosts):
        self._tag = f"elaunch-{uuid.uuid4().hex[:8]}"
        self.address = {host: f"10.77.0.{number}" for number, host in enumerate(hosts, 1)}

    def __enter__(self):
        switch = self._namespace("switch")
        ip("netns", "add", switch)
        ip("-n", switch, "link", "add", "name", "bridge0", "up", "type", "bridge")
        for host, address in self.address.items():
            namespace = self._namespace(host)
            ip("netns", "add", namespace)
            ip(
                "-n",
                switch,
                "link",
                "add",
                "name",
                f"to-{host}",
                "type",
                "veth",
                "peer",
                "name",
                "eth0",
                "netns",
                namespace,
            )
            ip("-n", switch, "link", "set", "dev", f"to-{host}", "master", "bridge0", "up")
            ip("-n", namespace, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("eth0", "lo"):
                ip("-n", namespace, "link", "set", device, "up")
        return self

    def __exit__(self, *_):
        for host in ("switch", *self.address):
            ip("netns", "delete", self._namespace(host))

    def on(self, host):
        """Put this before a command."""
        return ["ip", "netns", "exec", self._namespace(host)]

    def cut(self, host, *others):
        """Packets vanish without an answer, both ways: each side sends them to a card that does not exist."""
        for a, b in self._pairs(host, others):
            ip(
                "-n",
                self._namespace(a),
                "neighbour",
                "replace",
                self.address[b],
                "lladdr",
                "02:00:00:00:00:01",
                "dev",
                "eth0",
            )

    def heal(self, host, *others):
        for a, b in self._pairs(host, others):
            ip("-n", self._namespace(a), "neighbour", "delete", self.address[b], "dev", "eth0")

    def _pairs(self, host, others):
        return [pair for other in others for pair in ((host, other), (other, host))]

    def _namespace(self, host):
        return f"{self._tag}-{host}"
