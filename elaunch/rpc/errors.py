"""RPC's own errors, and how an exception travels."""

import contextlib
import pickle
import traceback
from typing import NamedTuple

from elaunch.errors import ConfigError

MAX_FAILURE_CHARS = 32_000  # a failure gains a traceback with each nested call that it passes through


class RpcConfigError(ConfigError, RuntimeError):
    """Bad input. Programs written for torch catch it as a RuntimeError."""


class RpcTimeout(RuntimeError, TimeoutError):
    """A call or a wait reached its time-out. The function may still be running."""


class WorkerLost(RuntimeError):
    """The worker has died, frozen or shut down."""


class WorkerAbsent(RpcConfigError, WorkerLost):
    """A group that workers may join has no worker of that name. It may have died before this one joined."""


class MissingCode(AttributeError, RuntimeError):
    """A message names a function or class that this worker lacks. Programs for torch catch either type."""


class BackwardAborted(RuntimeError):
    """A distributed backward pass has failed on another worker, which reports the cause."""


def timed_out(what: str, limit_s: float) -> RpcTimeout:
    return RpcTimeout(
        f"RPC ran for more than its time-out of {limit_s:g} s ({limit_s * 1000:.0f} ms): {what}"
    )


class CapturedError(NamedTuple):
    """An exception without its frames, which would keep the call's arguments alive."""

    pickled_type: bytes
    text: str

    @classmethod
    def of(cls, error: BaseException, worker: object) -> "CapturedError":
        pickled_type = b""
        # A callee's SystemExit must not end the caller.
        if isinstance(error, Exception):
            with contextlib.suppress(Exception):
                pickled_type = pickle.dumps(type(error))
        text = f"On {worker}:\n{''.join(traceback.format_exception(error))}"
        if len(text) > MAX_FAILURE_CHARS:
            text = f"{text[: MAX_FAILURE_CHARS // 2]}\n[...]\n{text[-MAX_FAILURE_CHARS // 2 :]}"
        return cls(pickled_type, text)

    @classmethod
    def local(cls, error: BaseException) -> "CapturedError":
        """Captures an error of RPC's own, without the traceback, which would tell the program nothing."""
        return cls(pickle.dumps(type(error)), str(error))

    @classmethod
    def saying(cls, text: str) -> "CapturedError":
        return cls(b"", text)

    def rebuild(self) -> Exception:
        with contextlib.suppress(Exception):
            error = pickle.loads(self.pickled_type)(self.text)
            if isinstance(error, Exception):
                if self.text.partition("\n")[0] not in str(error):  # the type words its own message
                    error.add_note(self.text)
                return error
        if self.pickled_type:
            return RuntimeError(
                f"Its type cannot be made here. Original exception on remote side was {self.text}"
            )
        return RuntimeError(self.text)
