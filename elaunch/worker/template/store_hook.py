"""Stands where a worker opens or dials torch's `TCPStore`, so a script that never does pays nothing.

MASTER_PORT is free when a round starts, and `init_process_group` has rank 0 serve it. A script that dials the port
by itself expects torchrun's store there, so the agents are asked to serve one. Rank 0 then becomes its client.

An address that the embedded coordinator holds is replaced with the round's own. And a rank does not dial before
rank 0 listens: warm ranks get there within milliseconds of each other, and one that is refused sleeps for half a
second.
"""

from __future__ import annotations

import marshal
import os
import sys
import time

from .interception import as_import_machinery, intercept_loads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MODULE = "torch.distributed.rendezvous"
SOCKET_VARIABLE = "ELAUNCH_TORCH_STORE_SOCKET"  # the agent's name in the abstract namespace
SERVED = b"served"

_PATIENCE_S = 10.0  # after which torch's own retries and messages take over
_HEAD_START_S = 0.25  # for a rank 0 that is about to serve the port by itself
_ANSWER_TIMEOUT_S = 360.0  # the server has to import torch, perhaps from a slow file system
_MIN_PAUSE_S, _MAX_PAUSE_S = 0.001, 0.05
# These are the first parameters of `TCPStore`.
_PARAMETERS = (
    "host_name",
    "port",
    "world_size",
    "is_master",
    "timeout",
    "wait_for_workers",
    "multi_tenant",
    "master_listen_fd",
)
_LOOPBACK = "127.0.0.1"
_START_UP_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "start_up")


def hooked_python_path(python_path: str | None) -> str:
    """Returns the PYTHONPATH under which any Python installs this hook as it starts."""
    return f"{_START_UP_FOLDER}:{python_path}" if python_path else f"{_START_UP_FOLDER}/."


class StoreHook:
    def __init__(self) -> None:
        self._agent = os.environ.get(SOCKET_VARIABLE)
        self.note_round(os.environ)
        intercept_loads(self._load)

    def note_round(self, variables: Any) -> None:
        """Keeps the round's addresses. Call it before the script runs, since that may overwrite the variables."""
        host, _, port = variables.get("ELAUNCH_COORDINATOR", "").rpartition(":")
        self._taken_host, self._taken_port = host.strip("[]"), port
        self._master_host, self._master_port = variables.get("MASTER_ADDR"), variables.get("MASTER_PORT")
        self._is_rank_0 = variables.get("RANK") == "0"

    def pass_on(self) -> None:
        """Has the Pythons that this process starts install the hook too. `os.environ` stays as it is."""
        os.putenv("PYTHONPATH", hooked_python_path(os.environ.get("PYTHONPATH")))

    @as_import_machinery
    def _load(self, spec: Any, load: Callable[[Any], Any]) -> Any:
        module = load(spec)
        if spec.name == MODULE:
            self.patch(module)
        return module

    def patch(self, module: object) -> None:
        if create := vars(module).get("_create_c10d_store"):
            vars(module)["_create_c10d_store"] = self._around_rendezvous(create)
        if store := vars(module).get("TCPStore"):
            store.__init__ = self._around_constructor(store.__init__)

    def _around_rendezvous(self, create: Any) -> Any:
        def _create_c10d_store(*arguments: Any, **options: Any) -> Any:
            if len(arguments) >= 4:
                arguments = self._prepare(*arguments)
            try:
                return create(*arguments, **options)
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise

        return _create_c10d_store

    def _prepare(self, host: str, port: int, rank: int, world_size: int, *rest: Any) -> tuple[Any, ...]:
        host, port = self._redirect(host, port)
        if rank != 0:
            timeout_s = rest[0].total_seconds() if rest and hasattr(rest[0], "total_seconds") else _PATIENCE_S
            _wait_until_open(host, port, min(timeout_s, _PATIENCE_S))
        return host, port, rank, world_size, *rest

    def _around_constructor(self, construct: Any) -> Any:
        def __init__(store: Any, *arguments: Any, **options: Any) -> None:
            named = {**dict(zip(_PARAMETERS, arguments)), **options}
            in_rendezvous = sys._getframe(1).f_globals.get("__name__") == MODULE

            def call(**changes: Any) -> None:
                first = [changes.pop(name, value) for name, value in zip(_PARAMETERS, arguments)]
                construct(store, *first, *arguments[len(first) :], **{**options, **changes})

            try:
                self._construct(call, named, in_rendezvous)
            except BaseException as error:
                error.__traceback__ = None  # torch's constructor has no frame, so all below are ours
                raise

        __init__.__doc__ = construct.__doc__
        return __init__

    def _construct(self, call: Callable[..., None], named: dict[str, Any], in_rendezvous: bool) -> None:
        if not isinstance(named.get("host_name"), str) or "port" not in named:
            return call()  # torch will say what is wrong
        host, port = self._redirect(named["host_name"], named["port"])
        is_private = self._master_host == _LOOPBACK and str(port) == self._master_port
        if named.get("is_master"):
            try:
                if is_private and host == _LOOPBACK and named.get("master_listen_fd") is None:
                    return _serve_on_loopback(call, port)
                return call(host_name=host, port=port)
            except RuntimeError:
                if str(port) != self._master_port or not self._ask_agent(start=False):
                    raise
            return call(host_name=self._master_host, port=port, is_master=False)
        if is_private and _same_host(host, _LOOPBACK):
            host = _LOOPBACK  # A job on one node is served only there.
        if not in_rendezvous and str(port) == self._master_port and _same_host(host, self._master_host):
            if not self._is_rank_0:
                _wait_until_open(host, port, _HEAD_START_S)
            if self._ask_agent(start=True):
                host = self._master_host
        return call(host_name=host, port=port)

    def _redirect(self, host: str, port: int) -> tuple[str, int]:
        if self._taken_port and str(port) == self._taken_port and _same_host(host, self._taken_host):
            return self._master_host, int(self._master_port)
        return host, port

    def _ask_agent(self, start: bool) -> bool:
        """Returns whether the agents serve the store. If they have tried and failed, they say why."""
        socket, torch_folder = sys.modules["socket"], sys.modules["torch"].__path__[0]
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as channel:
                channel.settimeout(_ANSWER_TIMEOUT_S)
                channel.connect(f"\0{self._agent}")
                channel.send(marshal.dumps((start, sys.executable, os.path.dirname(torch_folder)), 4))
                return bool(channel.recv(len(SERVED)) == SERVED)
        except OSError:
            return False  # torch then waits for a server, and reports its own time-out


def _serve_on_loopback(call: Callable[..., None], port: int) -> None:
    """Has the store listen on loopback alone. torch would take every interface, and has no authentication."""
    try:
        listener = sys.modules["socket"].create_server((_LOOPBACK, port), backlog=4096)
    except OSError:  # torch may have this server already, and will otherwise say what is wrong.
        return call(host_name=_LOOPBACK, port=port)
    fd = listener.detach()
    try:
        return call(host_name=_LOOPBACK, port=port, master_listen_fd=fd)
    except TypeError:  # The argument came with torch 2.1.
        os.close(fd)
    return call(host_name=_LOOPBACK, port=port)


def _same_host(one: str, other: str) -> bool:
    return one == other or bool(_addresses(one) & _addresses(other))


def _addresses(host: str) -> set[str]:
    """Resolves the host. All of this machine's addresses count as one, since torch's store listens on them all."""
    socket, found = sys.modules["socket"], set()
    try:
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            found.add(address[0])
            try:
                with socket.socket(family, kind) as trial:
                    trial.bind(address)
            except OSError:
                continue
            found.add("this machine")
    except (OSError, UnicodeError):
        pass  # torch will say what is wrong with the name
    return found


def _wait_until_open(host: str, port: int, timeout_s: float) -> None:
    socket, began_at = sys.modules.get("socket"), time.monotonic()
    while socket and (waited_s := time.monotonic() - began_at) < timeout_s:
        try:
            # As bytes, the name needs no IDNA codec, which is slow to import.
            socket.create_connection((host.encode(), port), timeout_s - waited_s).close()
        except ConnectionRefusedError:
            time.sleep(min(max(waited_s / 20, _MIN_PAUSE_S), _MAX_PAUSE_S))
            continue
        except Exception:
            pass  # torch will say what is wrong with the address
        return
