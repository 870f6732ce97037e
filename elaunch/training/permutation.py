"""Shuffles each epoch without listing it, so that any place in any epoch can be looked up at once.

The order is a Feistel network on the two digits of a number. It is defined here, and not by a library's generator,
because a job that resumes under another version of numpy must see the same order. Changing it breaks running jobs.
"""

import math

import numpy as np
import xxhash
from numpy.typing import NDArray

MAX_SIZE = 2**60

# Short digits mix slowly, so a small data set needs more rounds for an even shuffle.
_ROUNDS, _ROUNDS_IF_SHORT, _SHORT_BASE = 6, 12, 32
_ODD_NUMBERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
_HALF = np.uint64(32)

_Numbers = NDArray[np.uint64]


def samples_at(positions: _Numbers, size: int, seed: int) -> NDArray[np.int64]:
    """Return the samples at these positions of the stream in which shuffled epochs follow each other."""
    epochs, samples = np.divmod(positions, np.uint64(size))
    keys = _mixed(_mixed(epochs + np.uint64(xxhash.xxh3_64_intdigest(str(seed).encode()))))
    base = np.uint64(math.isqrt(size - 1) + 1)
    samples = _permuted(samples, keys, base)
    # Two digits hold a few numbers too many. Permuting those again leads back into the range.
    outside = np.flatnonzero(samples >= size)
    while len(outside):
        samples[outside] = _permuted(samples[outside], keys[outside], base)
        outside = outside[samples[outside] >= size]
    return samples.astype(np.int64)


def _permuted(numbers: _Numbers, keys: _Numbers, base: np.uint64) -> _Numbers:
    high, low = np.divmod(numbers, base)
    for _ in range(_ROUNDS if base > _SHORT_BASE else _ROUNDS_IF_SHORT):
        keys = keys + _ODD_NUMBERS[1]
        total = high + (((_mixed(low + keys) >> _HALF) * base) >> _HALF)
        # The difference wraps around when it would be negative, so the smaller of the two is the remainder.
        high, low = low, np.minimum(total, total - base)
    result: _Numbers = high * base + low
    return result


def _mixed(numbers: _Numbers) -> _Numbers:
    numbers = numbers * _ODD_NUMBERS[0]
    numbers ^= numbers >> _HALF
    numbers *= _ODD_NUMBERS[1]
    return numbers
