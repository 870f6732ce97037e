"""What a node offers to a round: its address, its ports, and on group rank 0 the workers' store."""

import asyncio
import contextlib
import importlib
import os
import socket
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from elaunch.auth import derive_key
from elaunch.endpoints import LOOPBACK, Endpoint, is_address, is_loopback, listen
from elaunch.errors import ConfigError
from elaunch.net.calls import Peers
from elaunch.rendezvous.config import Plan
from elaunch.rendezvous.coordinators.contract import Coordinator
from elaunch.rendezvous.ports import PortClaim
from elaunch.rendezvous.protocol.messages import Prepared
from elaunch.rendezvous.protocol.records import Job
from elaunch.threads import in_thread

if TYPE_CHECKING:
    from elaunch.store.server import StoreServer

_RETRY_STORE_S = 0.2


class _RoundPorts:
    def __init__(self, ports: range, bind_host: str) -> None:
        self.master, self.store = PortClaim.take(ports), PortClaim.take(ports)
        self._listener = _listen(bind_host, self.store.port)
        self._server: StoreServer | None = None
        self._starting: asyncio.Task[None] | None = None

    def serve_store(self, key: bytes | None) -> None:
        """Serves the workers' store. Most jobs never use it, so it is loaded when the first client connects."""
        loop = asyncio.get_running_loop()

        def connected() -> None:
            loop.remove_reader(self._listener)
            self._starting = loop.create_task(self._start_store(key))

        loop.add_reader(self._listener, connected)

    async def _start_store(self, key: bytes | None) -> None:
        """Loads and starts the store's server, while clients wait in the listener's backlog."""
        while self._server is None:
            try:
                # On a thread, since the module's file may be on a file system that hangs.
                module = await in_thread(partial(importlib.import_module, "elaunch.store.server"))
                self._server = module.StoreServer(self._listener, key)
            except (RuntimeError, OSError, ImportError):  # the workers have used up threads or descriptors
                await asyncio.sleep(_RETRY_STORE_S)

    def close(self) -> None:
        if self._starting:
            self._starting.cancel()
        if self._server:
            self._server.close()
        else:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
        self.master.release()
        self.store.release()


class NodeEndpoints:
    def __init__(self, plan: Plan, coordinator: Coordinator, peers: Peers) -> None:
        self.address = ""
        self._plan, self._coordinator, self._peers = plan, coordinator, peers
        self._alone = plan.settings.size.max_nodes == 1
        self._worker_secret = plan.secret or (os.urandom(32) if self._alone else None)
        self._peer_claim: PortClaim | None = None
        self._current: _RoundPorts | None = None
        self._next: _RoundPorts | None = None

    async def prepare(self, healthy: bool = True) -> Prepared:
        """Reserves the next round's ports. Call it once the coordinator has been reached."""
        plan = self._plan
        if self._peer_claim is None:
            self.address = plan.local_addr or self._coordinator.local_address or LOOPBACK
            self._peer_claim = PortClaim.take(plan.ports)
            await self._peers.listener.start(_listen(self._bind_host(self.address), self._peer_claim.port))
        ports = self._next = self._next or _RoundPorts(
            plan.ports, self._bind_host(self.for_workers(self.address))
        )
        hosting = self._coordinator.hosted_here
        return Prepared(
            self.address, self._peer_claim.port, ports.master.port, ports.store.port, hosting, healthy
        )

    @property
    def embedded_coordinator(self) -> Endpoint | None:
        return self._coordinator.endpoint

    @contextlib.contextmanager
    def listen(self) -> Iterator[socket.socket]:
        """Listens on a further port for other nodes. Call it after `prepare`."""
        claim = PortClaim.take(self._plan.ports)
        try:
            with _listen(self._bind_host(self.address), claim.port) as sock:
                yield sock
        finally:
            claim.release()

    def for_workers(self, address: str) -> str:
        """Returns the address that workers dial. Those of a single-node job stay on loopback, unless told otherwise."""
        return LOOPBACK if self._alone and not self._plan.local_addr and not is_loopback(address) else address

    def round_key(self, job: Job) -> bytes | None:
        return derive_key(self._worker_secret, "round", job.run, job.round) if self._worker_secret else None

    def enter_round(self, job: Job, group_rank: int) -> None:
        self._peers.hang_up()
        if self._current:
            self._current.close()
        self._current, self._next = self._next, None
        if self._current and group_rank == 0:
            self._current.serve_store(self.round_key(job))

    def open_test_ports(self, job: Job) -> tuple[int, int]:
        """Opens a master port and a store for a small job between rounds, in place of the last round's."""
        if self._current:
            self._current.close()
            self._current = None
        ports = self._current = _RoundPorts(self._plan.ports, self._bind_host(self.for_workers(self.address)))
        ports.serve_store(self.round_key(job))
        return ports.master.port, ports.store.port

    def close(self) -> None:
        for ports in filter(None, (self._current, self._next)):
            ports.close()
        if self._peer_claim:
            self._peer_claim.release()

    def _bind_host(self, address: str) -> str:
        if is_loopback(address):
            return address
        # A name or a given address may stand for another interface, or for a NAT in front of us.
        return address if is_address(address) and not self._plan.local_addr else ""


def _listen(host: str, port: int) -> socket.socket:
    try:
        return listen(host, port)
    except OSError as error:
        raise ConfigError(
            f"cannot listen on port {port} ({error}). Check --local-addr and --ports."
        ) from None
