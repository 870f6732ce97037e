"""Where `init_rpc` finds its rank, its world, its store and its key."""

import numbers
import os
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlsplit

from elaunch.auth import TOKEN_VARIABLE, derive_key, worker_key
from elaunch.rpc.errors import RpcConfigError
from elaunch.store import PrefixStore, Store, TCPStore, connect

_REMEDY = "Start the program with elaunch, or"


def require_key() -> bytes:
    if (key := worker_key()) is None:
        raise RpcConfigError(
            "RPC runs what its peers send, so it needs the job's secret, and there is none. "
            f"Set {TOKEN_VARIABLE} to the same value on every node (make one with: openssl rand -hex 32), "
            "or give elaunch --token-file."
        )
    return derive_key(key, "rpc")


def store_host(store: object) -> str | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return getattr(store, "host", None)


def _whole_number(name: str, value: object) -> int:
    if isinstance(value, numbers.Integral) or (isinstance(value, str) and value.strip().isdecimal()):
        return int(value)
    raise RpcConfigError(f"{name} is {value!r}. Give a whole number.")


def _variable(name: str, remedy: str) -> str:
    if value := os.environ.get(name, "").strip():
        return value
    raise RpcConfigError(f"{name} is not set. {_REMEDY} {remedy}.")


class StartupConfig:
    """Checks everything that can be checked before anything listens or waits."""

    def __init__(self, init_method: str, rank: int | None, world_size: int | None) -> None:
        try:
            url = urlsplit(init_method.strip())
            host, port = url.hostname, url.port
        except (AttributeError, ValueError):
            url, host, port = urlsplit(""), None, None
        if url.scheme != "env" and not (url.scheme == "tcp" and host and port):
            raise RpcConfigError(f"init_method is {init_method!r}. Give env:// or tcp://HOST:PORT.")
        query = dict(parse_qsl(url.query))

        def choose(name: str, given: int | None) -> int:
            if given is not None and given != -1:  # torch's way to say "not given"
                return _whole_number(name, given)
            return _whole_number(name, query.get(name) or _variable(name.upper(), f"give init_rpc {name}="))

        self.rank, self.world_size = choose("rank", rank), choose("world_size", world_size)
        if not 0 <= self.rank < self.world_size:
            raise RpcConfigError(
                f"rank {self.rank} is outside a world of {self.world_size}. Give 0 to world_size - 1."
            )
        self._master: tuple[str, int] | None = None
        if url.scheme == "tcp":
            assert host and port
            self._master = host, port
        elif not os.environ.get("ELAUNCH_STORE", "").strip():
            remedy = "set MASTER_ADDR and MASTER_PORT, or give init_method tcp://HOST:PORT"
            host = _variable("MASTER_ADDR", remedy)
            self._master = host, _whole_number("MASTER_PORT", _variable("MASTER_PORT", remedy))
        require_key()

    @contextmanager
    def open_store(self, timeout_s: float) -> Iterator[Store]:
        """RPC needs the store only to start, so rank 0 is not special afterwards."""
        if self._master is None:
            store = connect(timeout_s)
        else:
            store = TCPStore(*self._master, is_master=self.rank == 0, timeout=timeout_s, multi_tenant=True)
        with store:
            # The round's store outlives a shutdown, and the next start must not read this one's cards.
            start = store.add(f"elaunch/rpc/starts/{self.rank}", 1)
            yield PrefixStore(f"elaunch/rpc/{start}", store)
