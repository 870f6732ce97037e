"""This process's agent."""

import os
from typing import Any

from elaunch.transport import ForkedError

# The modules that ask for it lie below `Agent`, and each names the type that it needs.
agent: Any = None
_inherited: list[Any] = []  # kept, so that a forked child runs none of their finalizers


def get() -> Any:
    if (found := agent) is not None:
        return found
    if _inherited:
        raise ForkedError(
            "RPC has not been initialized in this process, and its parent's cannot be used after fork. "
            "Make the call in the parent."
        )
    raise not_initialized()


def not_initialized() -> RuntimeError:
    return RuntimeError(
        "RPC has not been initialized, or has been shut down. Call elaunch.rpc.init_rpc first."
    )


def _disown() -> None:
    global agent
    if agent is not None:
        _inherited.append(agent)
        agent = None


os.register_at_fork(after_in_child=_disown)
