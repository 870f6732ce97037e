import asyncio
import importlib
import socket
import threading

import pytest

from elaunch.rendezvous.ports import DEFAULT_PORTS
from elaunch.rendezvous.round_ports import _RoundPorts
from elaunch.store import wire


@pytest.mark.parametrize("fault", ["the import hangs", "no thread can start"])
def test_the_loop_goes_on_while_the_store_cannot_start_and_its_client_is_served_later(fault, monkeypatch):
    met, mended = threading.Event(), threading.Event()
    import_module, start = importlib.import_module, threading.Thread.start

    def slow_import(name):
        met.set()
        assert mended.wait(60)
        return import_module(name)

    def failing_start(thread):
        if thread.name == "elaunch-store" and not mended.is_set():
            met.set()
            raise RuntimeError("can't start new thread")
        start(thread)

    async def scenario():
        ports = _RoundPorts(DEFAULT_PORTS, "127.0.0.1")
        ports.serve_store(None)
        with socket.create_connection(("127.0.0.1", ports.store.port)) as client:
            client.setblocking(False)
            async with asyncio.timeout(30):
                while not met.is_set():
                    await asyncio.sleep(0.01)
                mended.set()
                assert await asyncio.get_running_loop().sock_recv(client, len(wire.MAGIC)) == wire.MAGIC
        ports.close()

    if fault == "the import hangs":
        monkeypatch.setattr(importlib, "import_module", slow_import)
    else:
        monkeypatch.setattr(threading.Thread, "start", failing_start)
    asyncio.run(scenario())
