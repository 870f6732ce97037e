"""One node of a job whose coordinator moves: its client, its server and its lifelines, in virtual time."""

import math
from collections import deque
from functools import partial

from elaunch.rendezvous.coordinators.contract import Txn, Unreachable
from elaunch.rendezvous.coordinators.keyspace import Keyspace
from elaunch.rendezvous.protocol.messages import (
    RETRY_S,
    Changed,
    Commit,
    Grant,
    JobChanged,
    KeepAlive,
    Replied,
    Revoke,
    Unwatch,
    Watch,
)
from elaunch.rendezvous.protocol.succession import messages as m
from elaunch.rendezvous.protocol.succession.guard import Guard
from tests.simulation.agent import Agent

LINGER_S = 0.5  # of a host that has the verdict
_RETRANSMIT_S = 0.3
_SWEEP_S = 0.1


class Pipe:
    """One direction of a TCP connection. What is sent arrives in order, once there is a path."""

    def __init__(self, sender, receiver):
        self.is_open = True
        self._sender, self._receiver, self._world = sender, receiver, sender.world
        self._queue = deque()

    def send(self, action, *args):
        self._queue.append((action, args))
        if len(self._queue) == 1:
            self._world.send(self._deliver)

    def _deliver(self):
        if not (self.is_open and self._sender.powered and self._receiver.alive):
            return
        if self._world.path(self._sender, self._receiver) != "open" or self._receiver.frozen:
            self._world.after(_RETRANSMIT_S * self._world.rng.random(), self._deliver)
            return
        for _ in range(self._world.rng.randint(1, len(self._queue))):
            if self.is_open and self._receiver.alive and not self._receiver.frozen:
                action, args = self._queue[0]
                action(*args)
                self._queue.popleft()
        if self._queue:
            self._world.send(self._deliver)


class Connection:
    """From a client to the agent that it takes for the coordinator."""

    def __init__(self, client, server):
        self.client, self.server = client, server
        self.up, self.down = Pipe(client, server), Pipe(server, client)
        self.heard_at = -math.inf
        self.on_break = {}

    def close(self):
        if self.up.is_open:
            self.up.is_open = self.down.is_open = False
            self.server.clients.pop(self, None)
            self.client.connection = None
            for action in self.on_break.values():
                self.client.world.after(0.001, action)
            self.client.world.after(0.001, self.client.post, m.Disconnected())


class Lifeline:
    def __init__(self, holder, agent):
        self.holder, self.agent, self.world = holder, agent, holder.world
        self._pipe, self._wanted, self._last = None, True, None
        self.world.send(self._dial)

    def close(self):
        self._wanted = False
        self._drop()

    def reset(self):
        if self._pipe:
            self._drop()
            self.world.send(self._dial)

    def send(self, standing):
        self._pipe.send(self._receive, standing)

    def end(self):
        """The agent's kernel closes it."""
        self._pipe.send(self._closed)

    def _drop(self):
        if self._pipe:
            self._pipe.is_open, self._pipe = False, None
            del self.agent.held_lifelines[self]

    def _dial(self):
        holder, agent = self.holder, self.agent
        if not (self._wanted and holder.alive and agent.alive):
            return
        if self.world.path(holder, agent) != "open" or holder.frozen or agent.frozen:
            self.world.after(0.5, self._dial)
            return
        self._pipe, self._last, agent.held_lifelines[self] = Pipe(agent, holder), None, None
        self.send(agent.standing)

    def _receive(self, standing):
        self._last = standing
        self.holder.post(m.Heard(standing))

    def _closed(self):
        if self._last and self._last.role != "ended" and not self.world.proxied:
            self.holder.post(m.Died(self._last))


class MovingAgent(Agent):
    def __init__(self, world, settings):
        super().__init__(world, settings, hosts_coordinator=False, preflight=False)
        self.owns_endpoint = False
        self.standing = self.connection = self.guard = self.keys = None
        self.clients, self.held_lifelines, self.lifelines = {}, {}, {}
        self._followed, self._endpoint_node = None, ""
        self._dialling = None  # what waits for the connection
        self._responses, self._watches = {}, {}
        self._lingers_until, self.ended_at = -math.inf, math.inf

    @property
    def is_serving(self):
        return self.guard is not None and self.clock() < self.guard.serves_until

    def lose_connections_to(self, other):
        self.port.lose_link_to(other)
        if self.connection and self.connection.server is other:
            self.connection.close()
        if other.id in self.lifelines:
            self.lifelines[other.id].reset()

    def _perform(self, command):
        kind = type(command)
        if kind is JobChanged:
            self.world.checks.job_seen(self, command.job)
        if kind.__module__ != m.__name__ and kind not in (Grant, KeepAlive, Revoke, Commit, Watch, Unwatch):
            super()._perform(command)
            return
        self.world.note(self.name, command, ">")
        match command:
            case Watch():
                self._watches[id(command)] = command
                self._watch(command)
            case Unwatch(watch):
                del self._watches[id(watch)]
            case m.Publish(standing, urgent):
                self.standing = standing
                for lifeline in self.held_lifelines if urgent else ():
                    lifeline.send(standing)
            case m.Respond(called, standing):
                self._responses.pop(id(called))[1](standing)
            case m.Call(member, standing, _, timeout_s):
                callee = member and self.world.checks.by_id[member.id]
                done = lambda theirs: self.post(m.Returned(command, theirs))  # noqa: E731
                self._exchange(callee, standing, member is not None, timeout_s, done)
            case m.Probe(member):
                self.world.send(self._probe, self.world.checks.by_id[member.id])
            case m.KeepLifelines(members):
                wanted = [member.id for member in members]
                for node in [node for node in self.lifelines if node not in wanted]:
                    self.lifelines.pop(node).close()
                for node in wanted:
                    if node not in self.lifelines:
                        self.lifelines[node] = Lifeline(self, self.world.checks.by_id[node])
            case m.Follow(host):
                self._followed = host and self.world.checks.by_id[host.id]
                self._dialling = None
                wanted = host.id if host else self._endpoint_node
                if self.connection and self.connection.server.id != wanted:
                    self.connection.close()
            case m.Open(replica):
                self._drop_keys()
                self.keys = Keyspace(self.world.rng.randrange(1, 10**6))  # Hosts' clocks differ.
                post = partial(self.world.after, 0, self.post)
                self.guard, self.hosts_coordinator = (
                    Guard(self.keys, replica, self.settings, self.clock(), post),
                    True,
                )
                self._sweep(self.keys)
            case m.Serve():
                self.guard.serve(command)
            case m.Close():
                self._drop_keys()
            case _:
                self._request(command, lambda result, error: self.post(Replied(command, result, error)))

    def _probe(self, other):
        """A machine that is up answers for a frozen or dead agent, and so does a firewall that rejects."""
        if self.world.path(self, other) != "silent":
            self.world.send(self.post, m.Reached())

    def _exchange(self, callee, standing, asks, timeout_s, done):
        """Calls an agent, or else the endpoint. `done` gets its standing, or None."""
        world, at_endpoint, finished = self.world, callee is None, []
        callee = callee or world.endpoint

        def finish(theirs):
            if not finished:
                finished.append(True)
                if theirs and at_endpoint:
                    self._endpoint_node = theirs.node
                    self.post(m.HeardAtEndpoint(theirs, "the endpoint"))
                self.when_awake(done, theirs)

        def answer(theirs):
            if world.path(self, callee) == "open":
                world.send(finish, theirs)

        def arrive():
            path = world.path(self, callee) if callee else "rejected"
            if path == "rejected" or (path == "open" and not callee.alive):
                world.send(finish, None)
            elif path == "open":
                called = m.Called(standing, asks)
                callee._responses[id(called)] = called, answer
                callee.post(called)

        world.after(timeout_s, finish, None)
        world.send(arrive)

    def _connect(self, then):
        """Calls `then` with a connection or None, or never if the rules choose another coordinator meanwhile."""
        world, followed = self.world, self._followed
        if self.connection:
            then(self.connection)
            return
        if self._dialling is not None:
            self._dialling.append(then)
            return
        waiting = self._dialling = [then]
        if self.owns_endpoint and not followed and world.endpoint is not self:
            world.endpoint, self._endpoint_node = self, self.id
            world.checks.endpoint_replaced()
            world.after(0, self.post, m.BoundEndpoint())

        def greeted(theirs):
            if theirs and not by_endpoint:
                self.post(m.Heard(theirs))
            if self._dialling is waiting:
                self._dialling = None
                if theirs and (not self._followed or self._followed.id == theirs.node):
                    self.connection = Connection(self, world.checks.by_id[theirs.node])
            for each in waiting:
                each(self.connection)

        by_endpoint = not followed or followed.id == self._endpoint_node
        self._exchange(None if by_endpoint else followed, self.standing, False, 3.0, greeted)

    def _request(self, request, done, on_server=None):
        world, asked_at, finished = self.world, self.world.now, []

        def finish(result, error):
            if not finished:
                finished.append(True)
                done(result, error)

        def time_out():
            if not finished and self.connection and self.connection.heard_at < asked_at and not self.guard:
                self.connection.close()
            finish(None, "no answer")

        def reply(connection, result, error=""):
            connection.heard_at = world.now
            connection.on_break.pop(finish, None)
            finish(result, error)

        def send(connection):
            if not connection:
                finish(None, "refused")
            elif not finished:
                connection.on_break[finish] = partial(finish, None, "the connection was closed")
                respond = partial(connection.down.send, reply, connection)
                connection.server.receive(connection, request, respond, on_server)

        world.after(request.timeout_s, self.when_awake, time_out)
        world.after(0, self.when_awake, self._connect, send)

    def receive(self, connection, request, respond, on_server):
        if self.alive:
            connection.up.send(self._carry_out, connection, request, respond, on_server)
        elif self.world.now < self._lingers_until and self.world.path(self, connection.client) == "open":
            self._carry_out(connection, request, respond, on_server)
        elif self.powered:
            connection.down.send(connection.close)

    def _carry_out(self, connection, request, respond, on_server):
        keys, now = self.keys, self.clock()
        if not self.is_serving:
            respond(None, "it does not serve")
            return
        self.clients[connection] = None
        match request:
            case Grant(lease, ttl_s):
                respond(keys.grant(lease, ttl_s, now))
            case KeepAlive(lease):
                respond(keys.keep_alive(lease, now))
            case Revoke(lease):
                self.world.checks.revoking(connection.client, keys.leases.get(lease))
                respond(keys.revoke(lease))
            case Commit(txn):
                try:
                    self.guard.show(partial(respond, keys.commit(txn)))
                except Unreachable as error:
                    respond(None, str(error))
                if on_server:
                    on_server(connection)

    def _watch(self, watch):
        """As the driver runs one: a snapshot, the changes in order, and anew after any break."""
        asked_at, again = (
            self.clock(),
            partial(self.world.after, RETRY_S, self.when_awake, self._watch, watch),
        )
        is_live = [True]

        def is_wanted():
            return is_live and self._watches.get(id(watch)) is watch

        def broke():
            if is_wanted():
                is_live.clear()
                again()

        def snapshot(result, error):
            if error:
                broke()
            elif is_wanted():
                self.post(Changed(watch, result.entries, result.revision, asked_at))

        def follow(connection):
            keys, guard = connection.server.keys, connection.server.guard

            def deliver(entries):
                if is_wanted():
                    self.post(Changed(watch, tuple(entries)))

            def changed(entries):
                if is_wanted():
                    guard.show(partial(connection.down.send, deliver, entries))
                else:
                    keys.unwatch(changed)

            connection.on_break[broke] = broke
            keys.watch(watch.prefix, keys.revision, changed)

        if is_wanted():
            self._request(
                Commit(Txn(reads=(watch.prefix, *watch.also_read)), watch.timeout_s), snapshot, follow
            )

    def _sweep(self, keys):
        if keys is self.keys and self.alive:
            if self.frozen:
                keys.renew_all(self.clock())
            keys.expire(self.clock())
            self.world.after(_SWEEP_S, self._sweep, keys)

    def _drop_keys(self):
        self.guard, self.keys, self.hosts_coordinator = None, None, False
        for connection in self.clients:
            connection.down.send(connection.close)
        self.clients = {}

    def _end(self):
        lingers = self.guard and self.finished and self.finished.verdict
        self.hosts_coordinator, self.ended_at = False, self.world.now
        super()._end()
        for lifeline in self.held_lifelines:
            lifeline.end()
        for lifeline in self.lifelines.values():
            lifeline.close()
        if lingers:
            self._lingers_until = self.world.now + LINGER_S
            self.world.after(LINGER_S, self._drop_keys)
        else:
            self._drop_keys()
