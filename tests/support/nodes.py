"""Nodes without workers. Each runs the real protocol, driver and etcd client, and has its own port and connections."""

import asyncio
import random

from elaunch.endpoints import LOOPBACK, listen, parse_endpoints
from elaunch.etcd.gateway import Credentials
from elaunch.net.calls import Peers
from elaunch.rendezvous.coordinators.etcd import EtcdCoordinator
from elaunch.rendezvous.driver import Driver
from elaunch.rendezvous.protocol.messages import Prepare, Prepared, StartRound, StopRound
from elaunch.rendezvous.protocol.participant import Participant
from elaunch.rendezvous.protocol.records import Report


class BareNode:
    def __init__(self, endpoint, settings, coordinator_type=EtcdCoordinator):
        self.starts, self.stops = asyncio.Queue(), []
        self.participant = Participant(settings, random.Random())
        self._socket, self._peers = listen(LOOPBACK, 0), Peers(None, print)
        self.port = self.published_port = self._socket.getsockname()[1]
        coordinator = coordinator_type(parse_endpoints(endpoint), Credentials())
        self.driver = Driver(self.participant, coordinator, self._peers, self._perform)

    async def run(self):
        await self._peers.listener.start(self._socket)
        return await self.driver.run()

    def _perform(self, command):
        if isinstance(command, Prepare):
            self.driver.post(Prepared(LOOPBACK, self.published_port, 0, 0))
        elif isinstance(command, StartRound):
            self.starts.put_nowait(command)
        elif isinstance(command, StopRound):
            self.stops.append(command)
            self.participant.report(Report("stopped"))
            self.driver.wake()
