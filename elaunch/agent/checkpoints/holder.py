"""The holder: the process that keeps a node's checkpoints in memory. It outlives rounds, and ends with its agent.

Its descriptors are those in `link`. It never runs a pickle.
"""

import asyncio
import os
import signal
import socket
from collections.abc import Awaitable

from elaunch.agent.checkpoints import link
from elaunch.agent.checkpoints.driver import Driver, crash
from elaunch.agent.checkpoints.peer_calls import as_text
from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.worker_server import WorkerServer
from elaunch.agent.host import lift_descriptor_limit
from elaunch.checkpoint.rules.tasks import settled
from elaunch.net.channel import Channel

# Schedulers send these to every process of a job, and the last checkpoint is still to be written.
_IGNORED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


async def _obey(agent: Channel) -> None:
    await agent.shake_hands(link.SERVICE, None, dialled=False)
    driver = Driver(await agent.receive(link.Setup), agent.send)
    await driver.peers.listener.start(socket.socket(fileno=link.PEERS_FD))
    driver.scope.start(WorkerServer(driver).serve(socket.socket(fileno=link.WORKERS_FD)))

    async def report(number: int, work: Awaitable[None]) -> None:
        agent.send(link.Done(number, as_text(await settled(work) or "")))

    while True:
        number, message = await agent.receive(tuple[int, link.ToHolder])
        if isinstance(message, link.Others):
            driver.take_others(message.agents)
        elif isinstance(message, link.BufferTaken):
            driver.note_taken(message.buffer, message.is_held)
        elif isinstance(message, m.RoundBegan):
            driver.peers.hang_up()
        if isinstance(message, link.Ping | link.Others | link.BufferTaken):
            agent.send(link.Done(number))
        else:
            driver.scope.start(report(number, driver.run(driver.rules.obey(message))))


async def _serve() -> None:
    try:
        await _obey(Channel(*await asyncio.open_connection(sock=socket.socket(fileno=link.AGENT_FD))))
    except ConnectionError:
        os._exit(0)  # at once, whatever threads hang in storage
    except Exception as error:
        crash(error)


def main() -> None:
    for signum in _IGNORED:
        signal.signal(signum, signal.SIG_IGN)
    lift_descriptor_limit()
    asyncio.run(_serve())
