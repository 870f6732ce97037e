"""The future of one call."""

import math
from collections.abc import Callable
from typing import Any

from elaunch.rpc import profiler
from elaunch.rpc.errors import CapturedError
from elaunch.rpc.futures import Future, not_done
from elaunch.rpc.messages import pickling
from elaunch.rpc.replies.reader import ReplyReader


class Call(Future[Any]):
    """A call's future. The first thread that wants its value unpickles it, never the reader."""

    __slots__ = (
        "_pickler",
        "_reader",
        "_reply",
        "answered",
        "deadline",
        "kind",
        "limit_s",
        "record",
        "span",
        "subject",
    )

    def __init__(self, reader: ReplyReader, kind: int, subject: Any, limit_s: float, started: float) -> None:
        Future.__init__(self)
        self._reader = reader
        self._pickler = pickling.active
        self._reply: pickling.Dumped | None = None
        self.kind = kind
        self.subject = subject  # the function, or the RRef that a fetch keeps alive
        self.limit_s = limit_s
        self.deadline = started + limit_s if limit_s else math.inf
        self.answered = False
        self.span: profiler.Span | None = None
        self.record: Any = None  # for torch's legacy profiler

    def value(self) -> Any:
        if not self._done:  # first: the reply may be on its way in
            raise not_done()
        if self._reply is not None:
            self._unpickle()
        if type(self._value) is CapturedError:
            raise self._value.rebuild()  # anew each time: a stored exception would keep its raiser's frames
        return Future.value(self)

    def _unpickle(self) -> None:
        with self._lock:
            if self._reply is not None and self._value is None:
                try:
                    self._value = pickling.load(self._pickler, self._reply)
                except Exception as error:
                    self._error, self._traceback = error, error.__traceback__
                self._reply = None

    def _has_failed(self) -> bool:
        return type(self._value) is CapturedError or self._error is not None

    def _wait(self, limit_s: float) -> bool:
        return self._reader.wait(self, limit_s)

    def _wait_for_dependent(self, dependent: Future[Any]) -> None:
        self._reader.wait(dependent, 0)

    def _add_callback(self, callback: Callable[[Any], Any], child: Future[Any] | None) -> None:
        Future._add_callback(self, callback, child)
        if not self._done:
            self._reader.wake()
