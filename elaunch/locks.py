"""A lock that Ctrl-C cannot leave held.

Python 3.14 runs signal handlers between a C `__enter__` and the body of its `with`, and then skips `__exit__`
(CPython's gh-148874, fixed in 3.15). Other versions use the plain lock.
"""

import sys
import threading
from operator import attrgetter
from typing import TYPE_CHECKING

__all__: list[str] = []

if TYPE_CHECKING or sys.version_info[:2] != (3, 14):
    Lock = threading.Lock
else:

    class Lock:
        def __init__(self) -> None:
            self._lock = lock = threading.Lock()
            self.acquire, self.release, self.locked = lock.acquire, lock.release, lock.locked
            self._acquisitions = iter(lock.acquire, None)

        def __enter__(self) -> None:
            # Unlike a call, a step of a loop is not followed by a signal handler.
            for _ in self._acquisitions:
                return

        # A Python function could be interrupted on its way in.
        __exit__ = property(attrgetter("_lock.__exit__"))
