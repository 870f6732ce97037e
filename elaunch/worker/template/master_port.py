"""Keeps a rank from dialling torch's store before rank 0 has opened it.

Warm ranks get there within milliseconds of each other, and one that is refused sleeps for half a second. The wait
stands where torch dials, so a script that never does pays nothing.
"""

from __future__ import annotations

import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PATIENCE_S = 10.0  # after which torch's own retries and messages take over
_MIN_PAUSE_S, _MAX_PAUSE_S = 0.001, 0.05


def hold_early_dials() -> None:
    rendezvous = getattr(sys.modules.get("torch.distributed.rendezvous"), "__dict__", {})
    if (create := rendezvous.get("_create_c10d_store")) is None:
        return

    def create_when_open(*arguments: Any, **options: Any) -> Any:
        rendezvous["_create_c10d_store"] = create
        if len(arguments) >= 4 and arguments[2] != 0:
            host, port, _, _, *rest = arguments
            timeout_s = rest[0].total_seconds() if rest and hasattr(rest[0], "total_seconds") else _PATIENCE_S
            _wait_until_open(host, port, min(timeout_s, _PATIENCE_S))
        try:
            return create(*arguments, **options)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
            raise

    rendezvous["_create_c10d_store"] = create_when_open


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
