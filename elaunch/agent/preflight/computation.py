"""A computation with a known answer, for the floating-point unit, the integer unit and memory."""

import hashlib
import math

_ORDER = 64
_PRIME = 2**1279 - 1
_DIGEST = "341aacac661ccb210720bedaa9ead5d668fe5ea41a73532fc147c71e34040df1"


def wrong_answer() -> str:
    """Returns which part went wrong, or nothing. It takes tens of milliseconds, so call it on a thread."""
    # A Hadamard matrix times its transpose is a multiple of the identity, and every term is exact.
    rows = [[(-1.0) ** (i & j).bit_count() for j in range(_ORDER)] for i in range(_ORDER)]
    for i, row in enumerate(rows):
        for j, other in enumerate(rows):
            if math.fsum(map(float.__mul__, row, other)) != (_ORDER if i == j else 0):
                return "a matrix product"
    if pow(3, _PRIME - 1, _PRIME) != 1:  # Fermat's little theorem
        return "a modular power"
    if hashlib.sha256(bytes(range(256)) * 2**16).hexdigest() != _DIGEST:
        return "the checksum of 16 MiB of memory"
    return ""
