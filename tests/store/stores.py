"""One store of each kind, for the suites that all must pass."""

import socket
import uuid
from contextlib import closing, contextmanager

from elaunch.store import EtcdStore, HashStore, PrefixStore, TCPStore
from elaunch.store.file import FileStore
from elaunch.store.server import StoreServer

KEY = b"k" * 32
KINDS = ["hash", "tcp", "prefix", "etcd"]


class RemoteStore(TCPStore):
    _tcp_only = True


@contextmanager
def open_store(request):
    if request.param == "hash":
        yield HashStore(60)
    elif request.param == "file":
        with FileStore(request.getfixturevalue("tmp_path") / "store", 60) as store:
            yield store
    elif request.param == "torch":
        import torch.distributed

        yield torch.distributed.HashStore()
    elif request.param == "etcd":
        with EtcdStore(request.getfixturevalue("etcd").endpoint, f"/{uuid.uuid4()}", 60) as store:
            yield store
    else:
        kind = RemoteStore if request.param == "encrypted" else TCPStore
        with kind("127.0.0.1", 0, is_master=True, timeout=60, key=KEY) as store:
            if request.param == "prefix":
                store.set("outside", "the prefix")
                yield PrefixStore("inner", PrefixStore("outer", store))
            else:
                yield store


@contextmanager
def serve(key=KEY):
    """Yields a server and its port."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    port = listener.getsockname()[1]
    with closing(StoreServer(listener, key)) as server:
        yield server, port
