"""Collectives on flat arrays.

Small arrays travel with the agreement on the call, medium ones along a binomial tree, and large ones round
a ring in pieces. The order of additions depends only on the sizes, never on timing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from elaunch.collectives.arrays import Flat
from elaunch.collectives.exchange import Exchange

GATHERED_BYTES = 2**18  # all ranks' arrays together
TREE_BYTES = 2**18
PIECE_BYTES = 2**20  # stays in cache from receiving to reducing to sending
# A rank sends this many pieces more than it has received: enough to hide latency, too few to fill every link.
PIECES_AHEAD = 4

UFUNCS = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum, "product": np.multiply}


@dataclass(frozen=True, slots=True)
class Reduction:
    combine: np.ufunc
    divisor: int = 1

    def finish(self, total: Flat) -> None:
        if self.divisor != 1:
            np.divide(total, self.divisor, out=total)

    def is_reproducible(self, kind: str) -> bool:
        """Returns whether any two processors give the same bits. They differ on min(0.0, -0.0), and in fusing."""
        if kind == "c":
            return self.combine is np.add and self.divisor == 1
        return kind != "f" or self.combine in (np.add, np.multiply)


def all_reduce(exchange: Exchange, flat: Flat, reduction: Reduction) -> None:
    rank, size = exchange.rank, exchange.world_size
    if size > 1 and flat.nbytes * size <= GATHERED_BYTES and reduction.is_reproducible(flat.dtype.kind):
        rows = exchange.agree(flat)
        reduction.combine(rows[rank], rows[rank - 1], out=flat)
        for other in range(2, size):
            reduction.combine(flat, rows[rank - other], out=flat)
        reduction.finish(flat)
        if flat.dtype.kind in "fc":  # which of two NaNs survives depends on the processor and on alignment
            flat[np.isnan(flat)] = np.nan
        return
    exchange.agree()
    if size == 1:
        return
    if flat.nbytes <= TREE_BYTES:
        _reduce_to_first(exchange, flat, reduction)
        _spread_from(exchange, flat, 0)
        return
    for block in _slices(flat, size * PIECES_AHEAD * _piece_items(flat)):
        bounds = split_bounds(block.size, size)
        shares = [block[bounds[owner] : bounds[owner + 1]] for owner in range(size)]
        for piece in _reduce_round_ring(exchange, shares, shares[rank], reduction):
            exchange.send(rank + 1, piece)
        _pass_round_ring(exchange, shares)


def reduce_scatter(exchange: Exchange, shares: Sequence[Flat], out: Flat, reduction: Reduction) -> None:
    exchange.agree()
    if exchange.world_size == 1:
        out[:] = shares[0]
        return
    step = PIECES_AHEAD * _piece_items(out)
    for start in range(0, max(share.size for share in shares), step):
        window = slice(start, start + step)
        for _ in _reduce_round_ring(exchange, [share[window] for share in shares], out[window], reduction):
            pass


def all_gather(exchange: Exchange, flat: Flat, out: Flat) -> None:
    rank, size = exchange.rank, exchange.world_size
    rows = out.reshape(size, flat.size)
    if out.nbytes <= GATHERED_BYTES:
        rows[(rank - np.arange(size)) % size] = exchange.agree(flat)
        return
    exchange.agree()
    rows[rank] = flat
    step = PIECES_AHEAD * _piece_items(flat)
    for start in range(0, flat.size if size > 1 else 0, step):
        shares = list(rows[:, start : start + step])
        for piece in _pieces(shares[rank]):
            exchange.send(rank + 1, piece)
        _pass_round_ring(exchange, shares)


def broadcast(exchange: Exchange, flat: Flat, root: int) -> None:
    rank, size = exchange.rank, exchange.world_size
    exchange.agree()
    if flat.nbytes <= TREE_BYTES:
        _spread_from(exchange, flat, root)
        return
    for piece in _pieces(flat):
        if rank != root:
            piece[:] = exchange.receive(rank - 1, piece)
        if (rank + 1) % size != root:
            exchange.send(rank + 1, piece)


def split_bounds(length: int, parts: int) -> list[int]:
    """Returns the indices at which `np.array_split` cuts, with both ends."""
    each, extra = divmod(length, parts)
    return [each * part + min(part, extra) for part in range(parts + 1)]


def _reduce_to_first(exchange: Exchange, flat: Flat, reduction: Reduction) -> None:
    rank = exchange.rank
    for distance in exchange.distances:
        if rank & distance:
            exchange.send(rank - distance, flat)
            return
        if rank + distance < exchange.world_size:
            reduction.combine(flat, exchange.receive(rank + distance, flat), out=flat)
    reduction.finish(flat)


def _spread_from(exchange: Exchange, flat: Flat, root: int) -> None:
    rank, size = exchange.rank, exchange.world_size
    place = (rank - root) % size
    for distance in exchange.distances:
        if distance <= place < 2 * distance:
            flat[:] = exchange.receive(rank - distance, flat)
        elif place < distance and place + distance < size:
            exchange.send(rank + distance, flat)


def _reduce_round_ring(
    exchange: Exchange, shares: Sequence[Flat], out: Flat, reduction: Reduction
) -> Iterator[Flat]:
    """Reduces every rank's `shares[rank]` into `out`, and yields each piece of it while that is in cache."""
    rank, size = exchange.rank, exchange.world_size
    for piece in _pieces(shares[rank - 1]):
        exchange.send(rank + 1, piece)
    for step in range(2, size):
        for piece in _pieces(shares[rank - step]):
            exchange.send(rank + 1, reduction.combine(exchange.receive(rank - 1, piece), piece))
    for piece, total in zip(_pieces(shares[rank]), _pieces(out), strict=True):
        reduction.combine(exchange.receive(rank - 1, piece), piece, out=total)
        reduction.finish(total)
        yield total


def _pass_round_ring(exchange: Exchange, shares: Sequence[Flat]) -> None:
    """Fills the other ranks' shares, once each rank has sent its own to the next."""
    rank, size = exchange.rank, exchange.world_size
    for step in range(1, size):
        for piece in _pieces(shares[rank - step]):
            piece[:] = exchange.receive(rank - 1, piece)
            if step < size - 1:
                exchange.send(rank + 1, piece)


def _piece_items(flat: Flat) -> int:
    return PIECE_BYTES // flat.itemsize


def _pieces(flat: Flat) -> list[Flat]:
    return _slices(flat, _piece_items(flat))


def _slices(flat: Flat, length: int) -> list[Flat]:
    return [flat[start : start + length] for start in range(0, flat.size, length)]
