"""The options of `init_rpc`."""

import numbers
import threading
from dataclasses import dataclass
from typing import Any

from elaunch.rpc.errors import RpcConfigError
from elaunch.transport import LinkOptions

DEFAULT_TIMEOUT_S = 60.0
DEFAULT_INIT_METHOD = "env://"
UNSET_TIMEOUT = -1.0


def to_limit(timeout: float, name: str = "timeout") -> float:
    """Checks a time-out, and returns it in seconds, where 0 means no limit."""
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {type(timeout).__name__}")
    limit_s = float(timeout)
    if not limit_s >= 0:
        raise RpcConfigError(f"{name} is {timeout}. Give a number of seconds, or 0 for no limit.")
    return limit_s if limit_s < threading.TIMEOUT_MAX / 2 else 0.0


@dataclass(kw_only=True, eq=False)
class RpcBackendOptions:
    """The options in docs/reference/rpc.md. Those that are None default to the environment's."""

    num_worker_threads: int = 16
    rpc_timeout: float = DEFAULT_TIMEOUT_S
    init_method: str = DEFAULT_INIT_METHOD
    num_send_recv_threads: int | None = None  # another name for num_worker_threads
    init_timeout: float = 300.0
    max_blocked_handlers: int = 2048
    max_pending_calls: int = 10_000
    max_message_bytes: int = 16 << 30
    strict_rrefs: bool = False
    encrypt: bool | None = None
    tcp_only: bool | None = None
    heartbeat_timeout: float | None = None
    device_maps: object = None
    devices: object = None
    _transports: object = None  # these two tune torch's transport, and have no effect
    _channels: object = None

    def __post_init__(self) -> None:
        if self.device_maps or self.devices:
            raise RpcConfigError("RPC backend only supports CPU tensors. Drop device_maps and devices.")
        self._check()

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("num_worker_threads", "num_send_recv_threads"):
            super().__setattr__(name, to_limit(value, name) if name == "rpc_timeout" else value)
        elif value is not None or name == "num_worker_threads":
            vars(self).update(num_worker_threads=value, num_send_recv_threads=value)

    def _check(self) -> None:
        """Rejects bad values. `init_rpc` calls this again, since programs also assign to the attributes."""
        to_limit(self.init_timeout, "init_timeout")
        for name in ("num_worker_threads", "max_blocked_handlers", "max_pending_calls", "max_message_bytes"):
            count = getattr(self, name)
            if not isinstance(count, numbers.Integral) or int(count) < 1:
                raise RpcConfigError(f"{name} is {count!r}. Give a whole number, 1 or more.")

    def _link_options(self) -> LinkOptions:
        given: dict[str, Any] = {"encrypt": self.encrypt, "tcp_only": self.tcp_only}
        if self.heartbeat_timeout is not None:
            given["heartbeat_timeout_s"] = to_limit(self.heartbeat_timeout, "heartbeat_timeout")
        return LinkOptions(**{name: value for name, value in given.items() if value is not None})
