"""Hosts in network namespaces on one bridge, with real partitions. Needs root and iproute2."""

import subprocess
import uuid
from collections import Counter
from contextlib import ExitStack


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, timeout=30)


class Network:
    """Nothing is routed out: the bridge has a namespace of its own."""

    def __init__(self, hosts):
        self._tag = f"elaunch-{uuid.uuid4().hex[:8]}"
        self._boots = Counter()
        self.address = {host: f"10.77.0.{number}" for number, host in enumerate(hosts, 1)}

    def __enter__(self):
        switch = self._namespace("switch")
        with ExitStack() as undo:
            ip(f"netns add {switch}")
            undo.callback(ip, f"netns delete {switch}")
            ip(f"-n {switch} link add name bridge0 up type bridge")
            for host in self.address:
                self._add_host(host, switch, undo)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def on(self, host):
        """Put this before a command."""
        return ["ip", "netns", "exec", self._namespace(host)]

    def cut(self, host, *others):
        """Packets vanish without an answer, both ways: each side sends them to a card that does not exist."""
        for namespace, address in self._both_ways(host, others):
            ip(f"-n {namespace} neighbour replace {address} lladdr 02:00:00:00:00:01 dev eth0")

    def heal(self, host, *others):
        for namespace, address in self._both_ways(host, others):
            ip(f"-n {namespace} neighbour flush to {address} dev eth0 nud all")

    def reboot(self, host):
        """Gives the address to a fresh network stack. The old one keeps its connections, but loses its cable."""
        switch, old = self._namespace("switch"), self._namespace(host)
        ip(f"-n {old} link delete eth0")
        self._boots[host] += 1
        self._add_host(host, switch, self._undo)

    def _add_host(self, host, switch, undo):
        namespace = self._namespace(host)
        ip(f"netns add {namespace}")
        undo.callback(ip, f"netns delete {namespace}")
        ip(f"-n {switch} link add name to-{host} type veth peer name eth0 netns {namespace}")
        ip(f"-n {switch} link set dev to-{host} master bridge0 up")
        ip(f"-n {namespace} address add {self.address[host]}/24 dev eth0")
        for device in ("eth0", "lo"):
            ip(f"-n {namespace} link set {device} up")

    def unplug(self, host):
        ip(f"-n {self._namespace('switch')} link set dev to-{host} down")

    def _both_ways(self, host, others):
        pairs = [pair for other in others for pair in ((host, other), (other, host))]
        return [(self._namespace(sender), self.address[receiver]) for sender, receiver in pairs]

    def _namespace(self, host):
        return f"{self._tag}-{host}-{self._boots[host]}"
