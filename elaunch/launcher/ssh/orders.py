"""Makes each host's order from the launcher's flags and the hosts' answers."""

import fnmatch
import os
from collections.abc import Collection, Sequence
from typing import Any

from elaunch.agent.features import FEATURES
from elaunch.agent.options import shutdown_timeout_s
from elaunch.auth import TOKEN_VARIABLE, load_secret
from elaunch.endpoints import is_loopback
from elaunch.errors import ConfigError
from elaunch.launcher.ssh.hosts import SshHost, parse_hosts, read_hostfile
from elaunch.launcher.translate import Flags, embedded_without_endpoint, parse_nodes
from elaunch.parsing import split_list
from elaunch.rendezvous.conf import parse_ports
from elaunch.rendezvous.config import PASSWORD_VARIABLE

EXPORTED = (
    *("NCCL_*", "GLOO_*", "TORCH*", "OMP_NUM_THREADS", "PYTHONPATH", "PYTHON_EXEC", PASSWORD_VARIABLE),
    *("ELAUNCH_EXIT_TIMEOUT", "ELAUNCH_LINK_*"),
    *(name for feature in FEATURES for name in feature.variables),
)
_ONE_NODE_FLAGS = ("standalone", "node_rank", "node_name", "local_addr")

Offer = dict[str, Any]


class Orders:
    def __init__(self, flags: Flags, given: Collection[str], script: str, args: Sequence[str]) -> None:
        hosts = _hosts(flags)
        for name in _ONE_NODE_FLAGS:
            if name in given:
                raise ConfigError(f"--{name.replace('_', '-')} is for one node. Leave it out with --hosts.")
        nnodes = flags["nnodes"] if "nnodes" in given else str(len(hosts))
        self.min_nodes, max_nodes = parse_nodes(nnodes)
        if not 1 <= self.min_nodes <= min(max_nodes, len(hosts)):
            raise ConfigError(
                f"--nnodes is {nnodes}, with {len(hosts)} host(s). Leave it out to use them all."
            )
        self.hosts = hosts[:max_nodes]
        self.grace_s = shutdown_timeout_s(flags["shutdown_timeout"])
        self.coordinator_on_first_host = embedded_without_endpoint(flags)
        ports = parse_ports(flags["ports"])
        self.preparation = {"folder": os.getcwd(), "ports": [ports.start, ports.stop]}
        secret = load_secret(flags["token_file"])
        variables = _exported(split_list(",".join(flags["export"])))
        variables[TOKEN_VARIABLE] = os.fsdecode(secret) if secret else os.urandom(32).hex()
        self._given = given
        self._common = {"script": script, "args": args, "variables": variables}
        self._flags = flags | {
            "nnodes": nnodes,
            "rdzv_id": flags["rdzv_id"] or os.urandom(4).hex(),
            "shutdown_timeout": self.grace_s,
            "token_file": None,
        }

    def for_hosts(self, ready: Sequence[tuple[SshHost, Offer]]) -> list[dict[str, Any]]:
        flags = dict(self._flags)
        if self.coordinator_on_first_host:
            offers = [offer for _, offer in ready]
            found = {"master_addr": _address_of_first(offers), "master_port": offers[0]["port"]}
            flags |= {name: value for name, value in found.items() if name not in self._given}
            flags["rdzv_backend"] = "static"
        orders = []
        for rank, (host, _) in enumerate(ready):
            own: Flags = {"node_rank": rank, "node_name": host.name}
            if host.slots and "nproc_per_node" not in self._given and not flags["job"]:
                own["nproc_per_node"] = str(host.slots)
            orders.append(self._common | {"flags": flags | own})
        return orders


def _hosts(flags: Flags) -> list[SshHost]:
    if flags["hostfile"] is None:
        return parse_hosts(flags["hosts"])
    if flags["hosts"] is not None:
        raise ConfigError("--hosts and --hostfile exclude each other. Leave one out.")
    return read_hostfile(flags["hostfile"])


def _address_of_first(offers: Sequence[Offer]) -> str:
    """Returns the address that ssh arrived at, since the name given may be an alias that only our ssh knows."""
    address, hostname = offers[0]["address"], offers[0]["hostname"]
    one_machine = all(offer["hostname"] == hostname for offer in offers)
    return str(address if address and (one_machine or not is_loopback(address)) else hostname)


def _exported(patterns: Sequence[str]) -> dict[str, str]:
    for pattern in patterns:
        if "*" not in pattern and pattern not in os.environ:
            raise ConfigError(
                f"--export names {pattern}, which is not set. Give names of variables that are."
            )
    names = {name for pattern in (*EXPORTED, *patterns) for name in fnmatch.filter(os.environ, pattern)}
    return {name: os.environ[name] for name in names}
