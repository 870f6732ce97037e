"""Takes the workers' requests for torch's store to the agent of group rank 0, which starts the server."""

import asyncio
import contextlib
import marshal
import socket
import sys

from elaunch.agent.processes import tree
from elaunch.agent.rounds import LocalRound
from elaunch.agent.service import Service
from elaunch.agent.torch_store.server import EXIT_TIMEOUT_S, START_TIMEOUT_S, ServerTemplate, StoreServer
from elaunch.auth import peer_of
from elaunch.endpoints import BACKLOG
from elaunch.net.calls import PeerError
from elaunch.net.listener import accept_forever
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Job, peer_endpoint
from elaunch.worker.template.store_hook import SERVED, SOCKET_VARIABLE

_VERB = "torch-store"  # the request is a round's number, and whether to start a server
_MAX_REQUEST_BYTES = 16384
_RETRY_S = 0.1


class TorchStore(Service):
    title = "serving torch's store"

    _listener: socket.socket | None = None
    _server: StoreServer | None = None  # the round's, on group rank 0
    _template: ServerTemplate | None = None

    async def open(self) -> None:
        # Workers and templates keep the name, so a service that is opened again takes the same.
        name = f"elaunch-torch-store-{self.node.facts.id}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._listener.bind("\0" + name)
        self._listener.listen(BACKLOG)
        self.node.host.environment[SOCKET_VARIABLE] = name
        self.serve(_VERB, tuple[int, bool], self._answer_node)
        self.scope.start(accept_forever(self._listener, self._take))

    def job_changed(self, job: Job) -> None:
        """Stops the server once its round is over for the job. Until then, other nodes' workers may need it."""
        if self._server and self._server.round != job.round:
            self._server.stop()

    async def start_workers(self, round: LocalRound) -> None:
        await self._end_server()  # a fixed MASTER_PORT must be free again

    async def close(self, finished: Finished | None) -> None:
        await self._end_server()
        await self._end_template()
        if self._listener:
            self._listener.close()

    async def _end_server(self) -> None:
        server, self._server = self._server, None
        if server:
            server.stop()
            await server.wait()
            if not server.has_forked:  # The template would hold the port until it has imported torch.
                await self._end_template()

    async def _end_template(self) -> None:
        template, self._template = self._template, None
        if template:
            template.close()
            if template.exit:
                await asyncio.wait([template.exit], timeout=EXIT_TIMEOUT_S)

    def _take(self, connection: socket.socket) -> None:
        # Anyone can reach an abstract socket, and a request names a program to run.
        if peer_of(connection).pid in tree.descendants(set()):
            self.scope.start(self._answer_worker(connection))
        else:
            connection.close()

    async def _answer_worker(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with connection, contextlib.suppress(OSError, EOFError):
            start, python, folder = marshal.loads(await loop.sock_recv(connection, _MAX_REQUEST_BYTES))
            if not (round := self.node.round):
                return
            if round.start.group_rank == 0:
                is_served = await self._is_served(round, start, python, folder)
            else:
                is_served = await self._ask_first_node(round, start)
            if is_served:
                await loop.sock_sendall(connection, SERVED)

    async def _ask_first_node(self, round: LocalRound, start: bool) -> bool:
        """Asks the first node for the store, again and again while that node has not begun the round."""
        first, request = peer_endpoint(round.start.job.first_member), (round.number, start)
        deadline = asyncio.get_running_loop().time() + START_TIMEOUT_S
        while round is self.node.round and self.node.is_running:
            try:
                return bool(await self.node.peers.call(first, _VERB, request, bool, START_TIMEOUT_S))
            except (OSError, PeerError) as error:
                if not start:
                    break
                if asyncio.get_running_loop().time() > deadline:
                    self.node.say(f"the first node cannot be asked to serve torch's store: {error}")
                    break
            await asyncio.sleep(_RETRY_S)
        return False

    async def _answer_node(self, request: tuple[int, bool]) -> bool:
        """Serves another node's request with this node's own Python, since no other node chooses what runs here."""
        (number, start), round = request, self.node.round
        if not round or round.number != number or round.start.group_rank != 0 or not round.started_at:
            raise PeerError(f"this node does not lead round {number}")
        python, *_ = *self.node.host.program.interpreter, sys.executable
        return await self._is_served(round, start, python, "")

    async def _is_served(self, round: LocalRound, start: bool, python: str, folder: str) -> bool:
        if start and (not self._server or self._server.has_ended):
            if self._template and self._template.has_ended:
                self._template.close()
                self._template = None
            self._template = self._template or ServerTemplate(self.node, python, folder)
            self._server = StoreServer(self.node, self.scope, round.number, self._template)
        return bool(self._server and await self._server.answers())
