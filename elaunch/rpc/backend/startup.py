"""Finds the rank, the world, the store and the key for `init_rpc`."""

import numbers
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import parse_qsl, unquote, urlsplit

from elaunch import roles
from elaunch.auth import TOKEN_VARIABLE, derive_key, worker_key
from elaunch.errors import ConfigError
from elaunch.rpc.errors import RpcConfigError
from elaunch.store import PrefixStore, Store, StoreError, TCPStore, connect
from elaunch.store.file import FileStore
from elaunch.store.prefix import unwrap
from elaunch.store.tcp import STORE_VARIABLE
from elaunch.transport import local_address
from elaunch.worker.folder import OTHER_UNITS_VARIABLE

_REMEDY = "Start the program with elaunch, or"
_FILE_SUFFIX = ".elaunch"  # programs give the same path to torch's process group, whose format is its own
_FIXED_SIZE = "elaunch/rpc/fixed-size"


def require_key(spans_roles: bool = False) -> bytes:
    if (key := roles.job_key() if spans_roles else worker_key()) is None:
        raise RpcConfigError(
            "RPC runs what its peers send, so it needs the job's secret, and there is none. "
            f"Set {TOKEN_VARIABLE} to the same value on every node (make one with: openssl rand -hex 32), "
            "or give elaunch --token-file."
        )
    return derive_key(key, "rpc")


def own_address(store: Store) -> str:
    store, _ = unwrap(store)
    if isinstance(store, FileStore):  # the file may be shared between hosts, and names none
        with suppress(ConfigError):
            return local_address(socket.gethostname())
    return local_address(getattr(store, "host", None))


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
        is_file = url.scheme == "file" and url.netloc in ("", "localhost") and url.path.strip("/")
        if not (url.scheme == "env" or (url.scheme == "tcp" and host and port) or is_file):
            raise RpcConfigError(
                f"init_method is {init_method!r}. Give env://, tcp://HOST:PORT or file:///ABSOLUTE/PATH."
            )
        query = dict(parse_qsl(url.query))

        is_sized = world_size not in (None, -1) or "world_size" in query
        self._spans_roles = url.scheme == "env" and not is_sized and OTHER_UNITS_VARIABLE in os.environ

        def choose(name: str, given: int | None) -> int | None:
            if given is not None and given != -1:  # torch's way to say "not given"
                return _whole_number(name, given)
            text = query.get(name) or ("" if self._spans_roles else os.environ.get(name.upper(), "").strip())
            return _whole_number(name, text) if text else None

        rank, self.world_size = choose("rank", rank), choose("world_size", world_size)
        self._lacks_rank = rank is None and self._spans_roles
        rank = 0 if self._lacks_rank else rank
        if rank is None:
            raise RpcConfigError(f"RANK is not set. {_REMEDY} give init_rpc rank=.")
        self.rank = rank
        if self.world_size is None and rank < 0:
            raise RpcConfigError(f"rank is {rank}. Give 0 or more.")
        if self.world_size is not None and not 0 <= rank < self.world_size:
            raise RpcConfigError(
                f"rank {rank} is outside a world of {self.world_size}. Give 0 to world_size - 1."
            )
        self._path = unquote(url.path).rstrip("/") + _FILE_SUFFIX if is_file else None
        # With a world_size RPC needs the store only to start, so rank 0 is not special afterwards.
        # A file that is left open shows the next worker that its content is of this run.
        self.keeps_store = self.world_size is None or self._path is not None
        self._master: tuple[str, int] | None = None
        if url.scheme == "tcp":
            assert host and port
            self._master = host, port
        elif not is_file and not os.environ.get(STORE_VARIABLE, "").strip():
            remedy = "set MASTER_ADDR and MASTER_PORT, or give init_method tcp://HOST:PORT"
            host = _variable("MASTER_ADDR", remedy)
            self._master = host, _whole_number("MASTER_PORT", _variable("MASTER_PORT", remedy))
        require_key(spans_roles=self.world_size is None)

    def choose_rank(self, store: Store, name: str) -> None:
        """Numbers the workers of all roles, whose own ranks would clash. A name keeps its number."""
        if self._lacks_rank:
            key = f"ranks/{name}"
            known = (
                store.get(key)
                if store.check([key])
                else store.compare_set(key, "", str(store.add("ranks", 1) - 1))
            )
            self.rank = int(known)

    @contextmanager
    def open_store(self, timeout_s: float) -> Iterator[Store]:
        store: Store
        if self._path is not None:
            store = FileStore(self._path, timeout_s)
        elif self._spans_roles:
            store = roles.job_store(timeout_s)
        elif self._master is None:
            store = connect(timeout_s)
        else:
            store = TCPStore(*self._master, is_master=self.rank == 0, timeout=timeout_s, multi_tenant=True)
        with store:
            if self.world_size is None:
                if store.check([_FIXED_SIZE]):
                    raise RpcConfigError(
                        "RPC group mixes statically and dynamically initialized members which is not supported. "
                        "Give world_size to every worker, or to none."
                    )
                yield PrefixStore("elaunch/rpc/open", store)
                return
            # The round's store outlives a shutdown, and the next start must not read this one's cards.
            start = store.add(f"elaunch/rpc/starts/{self.rank}", 1)
            store.set(_FIXED_SIZE, "")
            try:
                yield PrefixStore(f"elaunch/rpc/{start}", store)
            finally:
                if self._path is not None:
                    with suppress(StoreError):
                        store.delete_key(_FIXED_SIZE)
