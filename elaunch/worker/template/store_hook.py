"""Stands where `init_process_group` opens or dials torch's store, so a script that never does pays nothing.

An address that the embedded coordinator holds is replaced with the round's own. And a rank does not dial before
rank 0 listens: warm ranks get there within milliseconds of each other, and one that is refused sleeps for half a
second.
"""

from __future__ import annotations

import os
import sys
import time

from .interception import as_import_machinery, intercept_loads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MODULE = "torch.distributed.rendezvous"

_PATIENCE_S = 10.0  # after which torch's own retries and messages take over
_MIN_PAUSE_S, _MAX_PAUSE_S = 0.001, 0.05


class StoreHook:
    def __init__(self) -> None:
        self.note_round(os.environ)
        intercept_loads(self._load)

    def note_round(self, variables: Any) -> None:
        """Before the script runs, since it may overwrite them."""
        host, _, port = variables.get("ELAUNCH_COORDINATOR", "").rpartition(":")
        self._taken_host, self._taken_port = host.strip("[]"), port
        self._master_host, self._master_port = variables.get("MASTER_ADDR"), variables.get("MASTER_PORT")

    @as_import_machinery
    def _load(self, spec: Any, load: Callable[[Any], Any]) -> Any:
        module = load(spec)
        if spec.name == MODULE:
            self.patch(module)
        return module

    def patch(self, module: object) -> None:
        if (create := vars(module).get("_create_c10d_store")) is None:
            return

        def _create_c10d_store(*arguments: Any, **options: Any) -> Any:
            if len(arguments) >= 4:
                arguments = self._prepare(*arguments)
            try:
                return create(*arguments, **options)
            except BaseException as error:
                trace = error.__traceback__
                error.__traceback__ = trace and trace.tb_next  # without this frame
                raise

        vars(module)["_create_c10d_store"] = _create_c10d_store

    def _prepare(self, host: str, port: int, rank: int, world_size: int, *rest: Any) -> tuple[Any, ...]:
        if str(port) == self._taken_port and _same_host(host, self._taken_host):
            host, port = self._master_host, int(self._master_port)
        if rank != 0:
            timeout_s = rest[0].total_seconds() if rest and hasattr(rest[0], "total_seconds") else _PATIENCE_S
            _wait_until_open(host, port, min(timeout_s, _PATIENCE_S))
        return host, port, rank, world_size, *rest


def _same_host(one: str, other: str) -> bool:
    return one == other or bool(_addresses(one) & _addresses(other))


def _addresses(host: str) -> set[str]:
    """All of this machine's count as one, since torch's store listens on every interface."""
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
