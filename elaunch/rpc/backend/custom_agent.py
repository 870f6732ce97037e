"""Holds the agent of a registered backend that is not built on ours, and passes the program's calls on to it."""

from contextlib import ExitStack
from typing import Any

from elaunch.rpc.workers import WorkerInfo

_FORWARDED = ("rpc_sync", "rpc_async", "remote", "get_worker_info")


class CustomAgent:
    def __init__(self, backend: str, agent: object, info: WorkerInfo, timeout_s: float) -> None:
        self._backend, self._agent = backend, agent
        self.info = info
        self.timeout_s = timeout_s
        self.resources = ExitStack()  # closed after the agent

    def get_worker_infos(self) -> list[WorkerInfo]:
        return sorted(self._method("get_worker_infos")(), key=lambda info: info.id)

    def start(self) -> None:
        if hasattr(self._agent, "start"):
            self._agent.start()

    def shutdown(self, graceful: bool, limit_s: float) -> None:
        with self.resources:
            if hasattr(self._agent, "shutdown"):
                self._agent.shutdown(graceful, limit_s)

    def close(self) -> None:
        self.shutdown(False, 0)

    def _method(self, name: str) -> Any:
        if not hasattr(self._agent, name):
            raise RuntimeError(f"The agent of RPC backend {self._backend} has no method {name}(). Add one.")
        return getattr(self._agent, name)

    def __getattr__(self, name: str) -> Any:
        if name in _FORWARDED:
            return self._method(name)
        raise RuntimeError(
            f"RPC backend {self._backend} has an agent of its own, and this needs a built-in one. "
            "Return the agent that backend_registry.init_backend() makes."
        )
