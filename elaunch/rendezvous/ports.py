"""Free ports that stay free until a worker binds them."""

import os
import socket
from dataclasses import dataclass

from elaunch.errors import ConfigError

# Below the kernel's ephemeral range, so no outgoing connection takes one while a worker is still
# importing; also below torch's default ports and Kubernetes' node ports.
DEFAULT_PORTS = range(20000, 29000)


@dataclass
class PortClaim:
    """A reserved port. An abstract Unix socket named after it keeps other agents off, and dies with its owner."""

    port: int
    _marker: socket.socket

    @classmethod
    def take(cls, ports: range = DEFAULT_PORTS) -> "PortClaim":
        start = int.from_bytes(os.urandom(4))
        for offset in range(len(ports)):
            port = ports[(start + offset) % len(ports)]
            marker = socket.socket(socket.AF_UNIX)
            try:
                marker.bind(f"\0elaunch-port-{port}")
                with socket.socket() as probe:
                    # A port from a small range must be usable again while old connections linger.
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, ports is not DEFAULT_PORTS)
                    probe.bind(("", port))
            except OSError:
                marker.close()
            else:
                return cls(port, marker)
        raise ConfigError(
            f"every port from {ports[0]} to {ports[-1]} is busy. Free some, or give --ports a wider range."
        )

    def release(self) -> None:
        self._marker.close()
