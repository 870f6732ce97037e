"""The options of `init_rpc`."""

import numbers
import threading
from typing import Any

from elaunch.rpc.errors import RpcConfigError
from elaunch.transport import LinkOptions

DEFAULT_TIMEOUT_S = 60.0
DEFAULT_INIT_METHOD = "env://"
UNSET_TIMEOUT = -1.0


def to_limit(timeout: float, name: str = "timeout") -> float:
    """Seconds, where 0 means no limit."""
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {type(timeout).__name__}")
    limit_s = float(timeout)
    if not limit_s >= 0:
        raise RpcConfigError(f"{name} is {timeout}. Give a number of seconds, or 0 for no limit.")
    return limit_s if limit_s < threading.TIMEOUT_MAX / 2 else 0.0


class RpcBackendOptions:
    """See docs/reference/rpc.md. `encrypt`, `tcp_only` and `heartbeat_timeout` default to the environment's."""

    def __init__(
        self,
        *,
        num_worker_threads: int = 16,
        rpc_timeout: float = DEFAULT_TIMEOUT_S,
        init_method: str = DEFAULT_INIT_METHOD,
        num_send_recv_threads: int | None = None,
        init_timeout: float = 300.0,
        max_blocked_handlers: int = 2048,
        max_pending_calls: int = 10_000,
        max_message_bytes: int = 16 << 30,
        strict_rrefs: bool = False,
        encrypt: bool | None = None,
        tcp_only: bool | None = None,
        heartbeat_timeout: float | None = None,
        device_maps: object = None,
        devices: object = None,
        _transports: object = None,  # these two tune torch's transport, and have no effect
        _channels: object = None,
    ) -> None:
        if device_maps or devices:
            raise RpcConfigError("RPC backend only supports CPU tensors. Drop device_maps and devices.")
        self.num_worker_threads = (
            num_worker_threads if num_send_recv_threads is None else num_send_recv_threads
        )
        self.rpc_timeout = rpc_timeout
        self.init_method = init_method
        self.init_timeout = init_timeout
        self.max_blocked_handlers = max_blocked_handlers
        self.max_pending_calls = max_pending_calls
        self.max_message_bytes = max_message_bytes
        self.strict_rrefs = strict_rrefs
        self.encrypt = encrypt
        self.tcp_only = tcp_only
        self.heartbeat_timeout = heartbeat_timeout
        self._check()

    @property
    def rpc_timeout(self) -> float:
        return self._rpc_timeout_s

    @rpc_timeout.setter
    def rpc_timeout(self, timeout: float) -> None:
        self._rpc_timeout_s = to_limit(timeout, "rpc_timeout")

    @property
    def num_send_recv_threads(self) -> int:
        return self.num_worker_threads

    @num_send_recv_threads.setter
    def num_send_recv_threads(self, count: int) -> None:
        self.num_worker_threads = count

    def _check(self) -> None:
        """`init_rpc` calls this again, since programs also assign to the attributes."""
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
