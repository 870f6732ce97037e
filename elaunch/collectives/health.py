"""Whether a peer is alive, and still the incarnation that this rank first saw."""

import math
import threading
import time
from contextlib import suppress

from elaunch.collectives.errors import FailedPrecondition, Unavailable
from elaunch.transport import Card, Mesh

_LOOKUP_SLICE_S = 1.0
_STORE_PATIENCE_S = 2.0


def check_health(mesh: Mesh, peer: int, timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    card = mesh.pinned(peer) or _await_card(mesh, peer, timeout_s)
    patience_s = min(timeout_s, _STORE_PATIENCE_S)
    newer = _newer_card(mesh, card, patience_s)
    if newer is None:
        if not mesh.lost(peer) and _answers(mesh, card, deadline, timeout_s):
            mesh.connect(peer, _STORE_PATIENCE_S)
            return
        newer = _newer_card(mesh, card, patience_s) if mesh.pinned(peer) else None
    if newer is None:
        raise Unavailable(str(mesh.lost(peer) or f"rank {peer} does not answer at {card.address}"), peer)
    if not _answers(mesh, newer, deadline, timeout_s):
        raise Unavailable(f"rank {peer} has restarted, and does not answer at {newer.address}", peer)
    raise _restarted(card, newer)


def restart_error(
    mesh: Mesh, pinned: Card, patience_s: float = _STORE_PATIENCE_S
) -> FailedPrecondition | None:
    """Returns the error to raise if the store holds a newer card of that rank."""
    newer = _newer_card(mesh, pinned, patience_s)
    return None if newer is None else _restarted(pinned, newer)


def _answers(mesh: Mesh, card: Card, deadline: float, timeout_s: float) -> bool:
    left_s = deadline - time.monotonic()
    return mesh.probe(card, None if left_s == math.inf else max(left_s, timeout_s / 2))


def _newer_card(mesh: Mesh, pinned: Card, patience_s: float) -> Card | None:
    found: list[Card] = []

    def look() -> None:
        with suppress(Exception):
            found.append(mesh.lookup(pinned.rank, patience_s))

    # The store may have gone down with the peer, and must not delay or replace the news of that.
    thread = threading.Thread(target=look, name="elaunch-group-lookup", daemon=True)
    thread.start()
    thread.join(patience_s)
    return found[0] if found and found[0].incarnation != pinned.incarnation else None


def _restarted(pinned: Card, card: Card) -> FailedPrecondition:
    text = f"rank {card.rank} has restarted: "
    text += f"its incarnation was {pinned.incarnation:x} and is {card.incarnation:x}"
    if card.info != pinned.info:
        text += f"; its devices were {pinned.info.decode()} and are {card.info.decode()}"
    return FailedPrecondition(text, card.rank)


def _await_card(mesh: Mesh, peer: int, timeout_s: float) -> Card:
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            # In slices, so that closing the group ends the wait.
            return mesh.lookup(peer, min(deadline - time.monotonic(), _LOOKUP_SLICE_S))
        except TimeoutError:
            if time.monotonic() >= deadline:
                raise Unavailable(f"rank {peer} did not join within {timeout_s:g} s", peer) from None
