"""The embedded coordinator of a job of several nodes, which does the I/O for the rules that move it.

The first host serves at the endpoint, and a later one on its port for other agents. Whoever listens at the endpoint
tells a caller where the coordinator is.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from functools import partial

from elaunch import codec
from elaunch.endpoints import Endpoint, is_address, is_loopback, listen, parse_endpoint
from elaunch.errors import ConfigError
from elaunch.net import calls
from elaunch.net.calls import PeerError, Peers, exchange
from elaunch.net.channel import Channel, WrongSecret
from elaunch.net.handshake import FoundSecret, notice_key
from elaunch.rendezvous.coordinators.contract import Unreachable
from elaunch.rendezvous.coordinators.embedded import (
    SERVICE,
    EmbeddedCoordinator,
    Greeting,
    Reply,
    Request,
    Server,
)
from elaunch.rendezvous.coordinators.keyspace import Watcher
from elaunch.rendezvous.driver import Start
from elaunch.rendezvous.lifelines import Lifelines
from elaunch.rendezvous.protocol.messages import Message
from elaunch.rendezvous.protocol.records import Member, peer_endpoint
from elaunch.rendezvous.protocol.settings import Settings
from elaunch.rendezvous.protocol.succession import messages as m
from elaunch.rendezvous.protocol.succession.guard import Guard
from elaunch.timing import boot_time

_CALL_VERB = "standing"
_COORDINATOR_VERB = "coordinator"
_CONNECT_TIMEOUT_S = 3.0
_GONE = "it is gone, and another agent has its port"

_Respond = Callable[[m.Standing], object]


class _GuardedServer(Server):
    """Serves while the rules let it. It passes the greetings of the job's nodes to `greeted`."""

    def __init__(self, settings: Settings, greeted: Callable[[m.Standing | None, _Respond], None]) -> None:
        super().__init__()
        self.guard: Guard | None = None
        self._settings, self._greeted = settings, greeted
        self._clients: set[Channel] = set()  # those that have used the present keys
        self._deserted = asyncio.Event()

    def open(self, replica: m.Replica, post: Callable[[Message], None]) -> None:
        self.drop_keys()
        self.guard = Guard(self._keys, replica, self._settings, self._loop.time(), post)

    def drop_keys(self) -> None:
        self.guard, self._keys = None, self._new_keyspace()
        while self._clients:
            self._clients.pop().close()

    async def linger(self, linger_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(linger_s):
                while self._clients:
                    self._deserted.clear()
                    await self._deserted.wait()

    async def serve(self, channel: Channel) -> None:
        try:
            await super().serve(channel)
        finally:
            self._clients.discard(channel)
            if not self._clients:
                self._deserted.set()

    def _answer(self, channel: Channel, number: int, request: Request, watchers: dict[int, Watcher]) -> None:
        if isinstance(request, Greeting) and request.job_id == self._settings.job_id:
            theirs = codec.decode(request.body, m.Standing | None)
            self._greeted(theirs, lambda ours: channel.send(Reply(number, greeting=codec.encode(ours))))
        elif not self.guard:
            raise Unreachable("the coordinator is not there")
        elif boot_time() >= self.guard.serves_until:
            raise Unreachable("it is out of touch with too many nodes")
        else:
            self._clients.add(channel)
            super()._answer(channel, number, request, watchers)

    def _show(self, channel: Channel, reply: Reply) -> None:
        if self.guard:
            self.guard.show(partial(channel.send, reply))


class MovingCoordinator(EmbeddedCoordinator):
    """Without `connect_rules` it is only a client, which goes where the node at the endpoint sends it."""

    def __init__(
        self,
        endpoint: Endpoint,
        secret: bytes | None,
        is_host: bool | None,
        say: Callable[[str], None],
        settings: Settings,
    ) -> None:
        super().__init__(endpoint, secret, is_host, say)
        self.at_endpoint: m.Standing | None = None  # for a mere client: what the node there last said
        self._settings = settings
        self._rules: tuple[Peers, Lifelines, Start] | None = None
        self._post: Callable[[Message], None] = lambda _: None
        self._guarded: _GuardedServer | None = None
        self._host_node: Member | None = None
        self._endpoint_node = self._connected_node = ""
        self._responses: dict[int, tuple[m.Called, _Respond]] = {}  # by the identity of the event
        self._lifeline_tasks: dict[Member, asyncio.Task[None]] = {}

    @property
    def hosted_here(self) -> bool:
        return bool(self._guarded and self._guarded.guard)

    @property
    def _standing(self) -> m.Standing | None:
        return self._rules[1].standing if self._rules else None

    @property
    def _where(self) -> Endpoint:
        host = self._host_node
        return peer_endpoint(host) if host and host.id != self._endpoint_node else self.endpoint

    def connect_rules(self, peers: Peers, post: Callable[[Message], None], start: Start) -> None:
        self._rules, self._post = (peers, Lifelines(peers, post), start), post
        peers.offer(_CALL_VERB, tuple[str, m.Standing], self._answer_call)
        peers.offer_channel(_COORDINATOR_VERB, str, self._serve_peer)

    def perform(self, command: Message) -> bool:
        assert self._rules
        peers, lifelines, start = self._rules
        match command:
            case m.Publish(standing, urgent):
                lifelines.standing = standing
                if urgent:
                    lifelines.send_standing()
            case m.Respond(called, standing):
                self._responses.pop(id(called))[1](standing)
            case m.Call():
                start(self._exchange_standings(peers, command))
            case m.Probe():
                start(self._probe(command))
            case m.KeepLifelines(members):
                for member in self._lifeline_tasks.keys() - set(members):
                    self._lifeline_tasks.pop(member).cancel()
                for member in set(members) - self._lifeline_tasks.keys():
                    self._lifeline_tasks[member] = start(lifelines.keep(member))
            case m.Follow(host):
                self._follow(host)
            case m.Open(replica):
                self._own_server().open(replica, self._post)
                start(self._listen_on_endpoints_port(replica.host.address))
            case m.Serve():
                assert self._guarded and self._guarded.guard
                self._guarded.guard.serve(command)
            case m.Close():
                self._own_server().drop_keys()
            case _:
                return False
        return True

    async def stop_serving(self, linger_s: float) -> None:
        self._hang_up()
        if self._listener:
            await self._listener.close(linger_s if self.hosted_here else 0)
        if self._guarded:
            await self._guarded.linger(linger_s)
            self._guarded.drop_keys()

    def _own_server(self) -> _GuardedServer:
        self._server = self._guarded = self._guarded or _GuardedServer(self._settings, self._greeted)
        return self._guarded

    async def _try_hosting(self) -> None:
        if isinstance(self._secret, FoundSecret) and self._secret.kept_sockets and not self._listener:
            await self._host(self._secret.kept_sockets.pop())
        await super()._try_hosting()

    async def _host(self, sock: socket.socket) -> None:
        self._own_server()
        await super()._host(sock)
        self._endpoint_node = self._standing.node if self._standing else ""
        self._post(m.BoundEndpoint())
        if isinstance(secret := self._secret, FoundSecret):
            if secret.kept_sockets is not None:
                secret.kept_sockets.append(sock.dup())
            secret.on_notice = partial(self._post, m.ShutOut(bool(secret) and not secret.replaces_another))

    async def _listen_on_endpoints_port(self, address: str) -> None:
        """Lets a newcomer name this node in place of the endpoint's host. The job itself does not need that."""
        if self._listener:
            return
        try:
            sock = listen(address if is_address(address) or is_loopback(address) else "", self.endpoint.port)
        except OSError as error:
            # On loopback, a new agent at the endpoint has the port, and sends callers on.
            if not is_loopback(address):
                self._say(
                    f"new nodes cannot join through this one, since port {self.endpoint.port} fails ({error})"
                )
        else:
            await super()._host(sock)

    def _follow(self, host: Member | None) -> None:
        self._host_node = host
        if (host.id if host else self._endpoint_node) != self._connected_node:
            self._hang_up()

    def _hang_up(self) -> None:
        for task in filter(None, (self._connecting, self._reading)):
            task.cancel()

    async def _dial(self) -> Channel:
        if not self._host_node:
            await self._try_hosting()
        if not self._rules:  # It may have moved again.
            self._host_node = self.at_endpoint = None
        if self._where is self.endpoint:
            self._connected_node = self._endpoint_node
            channel = await self._dial_endpoint()
            theirs = await self._greet(channel, at_endpoint=True)
            self._connected_node = theirs.node if theirs else ""
            if not self._rules and theirs and theirs.replica:
                self._host_node, self.at_endpoint = theirs.replica.host, theirs
            if not self._host_node or self._host_node.id == self._connected_node:
                return channel
            channel.close()
        assert self._host_node
        self._connected_node = self._host_node.id
        return await self._dial_node(self._host_node)

    async def _dial_node(self, host: Member) -> Channel:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            channel = await Channel.connect(peer_endpoint(host), calls.SERVICE, self._secret)
            try:
                error, _ = await exchange(channel, _COORDINATOR_VERB, host.id)
                if error:
                    raise ConnectionError(error)
            except BaseException:
                channel.close()
                raise
        await self._greet(channel, at_endpoint=False)
        return channel

    async def _greet(self, channel: Channel, *, at_endpoint: bool) -> m.Standing | None:
        """Exchanges standings with a coordinator's node, unless it is of another job. A failure closes the channel."""
        try:
            address = channel.socket.getpeername()[0]
            channel.send((0, Greeting(self._settings.job_id, codec.encode(self._standing))))
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                greeting = (await channel.receive(Reply)).greeting
            theirs: m.Standing | None = codec.decode(greeting, m.Standing) if greeting else None
        except BaseException:
            channel.close()
            raise
        if at_endpoint:
            self._endpoint_node = theirs.node if theirs else ""
        if theirs:
            self._post(m.HeardAtEndpoint(theirs, address) if at_endpoint else m.Heard(theirs))
        return theirs

    def _disconnect(self, channel: Channel) -> None:
        super()._disconnect(channel)
        self._post(m.Disconnected())

    async def _exchange_standings(self, peers: Peers, call: m.Call) -> None:
        theirs = None
        # The rules take each of these for silence.
        with contextlib.suppress(OSError, PeerError, ConfigError):
            if member := call.member:
                request = member.id, call.standing
                theirs = await peers.call(
                    peer_endpoint(member), _CALL_VERB, request, m.Standing, call.timeout_s
                )
            else:
                async with asyncio.timeout(call.timeout_s):
                    theirs = await self._call_endpoint(call)
        self._post(m.Returned(call, theirs))

    async def _probe(self, probe: m.Probe) -> None:
        host, port, _ = peer_endpoint(probe.member)
        try:
            async with asyncio.timeout(probe.timeout_s):
                _, writer = await asyncio.open_connection(host, port)
                writer.close()
        except ConnectionRefusedError:
            pass
        except OSError:  # A router, or this machine itself, may say that there is no way there.
            return
        self._post(m.Reached())

    async def _call_endpoint(self, call: m.Call) -> m.Standing | None:
        endpoint = parse_endpoint(call.endpoint) if call.endpoint else self.endpoint
        try:
            channel = await Channel.connect(endpoint, SERVICE, self._secret)
        except WrongSecret:
            # The agent there would otherwise start a second job. This call is refused too.
            if call.standing.joined:
                (await Channel.connect(endpoint, SERVICE, notice_key(self._settings.job_id))).close()
            raise
        with contextlib.closing(channel):
            return await self._greet(channel, at_endpoint=not call.endpoint)

    def _greeted(self, theirs: m.Standing | None, respond: _Respond, asks: bool = False) -> None:
        called = m.Called(theirs, asks)
        self._responses[id(called)] = called, respond
        self._post(called)

    async def _answer_call(self, request: tuple[str, m.Standing]) -> m.Standing:
        self._check_is_for_us(request[0])
        answer = asyncio.Future[m.Standing]()
        self._greeted(request[1], lambda ours: None if answer.done() else answer.set_result(ours), asks=True)
        return await answer

    async def _serve_peer(self, node: str, channel: Channel) -> None:
        self._check_is_for_us(node)
        channel.send(("", None))
        await self._own_server().serve(channel)

    def _check_is_for_us(self, node: str) -> None:
        if not self._standing or self._standing.node != node:
            raise PeerError(_GONE)
