"""A store for the threads of one process."""

import threading

from elaunch.locks import Lock
from elaunch.store.base import DEFAULT_TIMEOUT, StoreError, Timeout
from elaunch.store.clients import Client
from elaunch.store.requests import DONE, Reply, Request
from elaunch.store.table import Table
from elaunch.store.tablestore import TableStore


class _Caller(Client):
    def __init__(self) -> None:
        self.reply = DONE
        self.answered = threading.Lock()
        self.answered.acquire()

    def deliver(self, reply: Reply) -> None:
        self.reply = reply
        self.answered.release()


class HashStore(TableStore):
    """A store in this process's memory, shared by its threads."""

    def __init__(self, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
        super().__init__(timeout)
        self._table = Table()
        self._lock = Lock()

    def _call(self, request: Request, timeout_s: float) -> Reply:
        caller = _Caller()
        try:
            with self._lock:
                self._table.apply(request, caller)
            caller.answered.acquire(timeout=min(timeout_s, threading.TIMEOUT_MAX))
        finally:
            with self._lock:
                caller.give_up()
        reply = caller.reply
        if reply.error:
            raise StoreError(reply.error)
        # Ranks share one reply, and each may change the list that it is given.
        return Reply(list(reply.values), reply.number, missing=reply.missing)
