"""The holder: the process that keeps a node's checkpoints in memory. It outlives rounds, and ends with its agent.

Descriptor 3 leads to the agent, 4 listens for workers, and 5 for other holders. It never unpickles anything.
"""

import asyncio
import os
import signal
import socket
import time
import traceback
from typing import NoReturn

from elaunch.agent.checkpoints import messages as m
from elaunch.agent.checkpoints.handover import Handover
from elaunch.agent.checkpoints.member import RoundMember
from elaunch.agent.checkpoints.replication import describe_silent_rank
from elaunch.agent.checkpoints.root import Roots
from elaunch.agent.checkpoints.share_server import ShareServer
from elaunch.agent.checkpoints.state import HolderRound, HolderState
from elaunch.agent.checkpoints.worker_server import WorkerServer
from elaunch.agent.scope import Scope
from elaunch.net.calls import PeerError
from elaunch.net.channel import Channel

AGENT_FD, WORKERS_FD, PEERS_FD = 3, 4, 5


class Holder:
    def __init__(self, setup: m.Setup, agent: Channel) -> None:
        self._agent = agent
        self._state = state = HolderState(setup, agent.send, Scope(_crash))
        shares = ShareServer(state)
        self._member = RoundMember(state, shares)
        self._roots, self._handover = Roots(state, self._member), Handover(state, shares)
        self._workers = WorkerServer(state, self._member, shares)
        self._idle: asyncio.Task[None] | None = None

    async def run(self) -> None:
        state = self._state
        await state.peers.listener.start(socket.socket(fileno=PEERS_FD))
        state.scope.start(self._workers.serve(socket.socket(fileno=WORKERS_FD)))
        while True:
            number, order = await self._agent.receive(tuple[int, m.Instruction])
            match order:
                case m.RoundBegan():
                    await self._begin_round(order)
                case m.RoundNodes() if state.round and state.round.key == order.key:
                    state.round.roster = order
                case m.RoundOver():
                    await self._end_round()
                    self._idle = state.scope.start(self._handover.while_idle())
                case m.SaveSoon() | m.Leave():
                    state.scope.start(self._carry_out(number, order))
                    continue
            state.changed()
            self._agent.send(m.Done(number))

    async def _begin_round(self, began: m.RoundBegan) -> None:
        state = self._state
        await self._end_round()
        if self._idle:
            self._idle.cancel()
        state.peers.hang_up()
        state.holdings.keep_all()  # until the plan says which
        state.round, state.tree.position = HolderRound(began, Scope(_crash)), None
        self._roots.round_began(state.round)

    async def _end_round(self) -> None:
        state, round = self._state, self._state.round
        if not round or round.ended_at:
            return
        round.ended_at = time.monotonic()
        if round.loaded_at:
            state.ran_s = round.ended_at - round.loaded_at
        if max(round.reached.values(), default=0) > 1 and not round.all_reached():
            state.say_once("pairing", describe_silent_rank(min(set(round.ranks) - round.reached.keys())))
        await round.scope.close(1)

    async def _carry_out(self, number: int, order: m.SaveSoon | m.Leave) -> None:
        state, round = self._state, self._state.round
        try:
            if isinstance(order, m.Leave):
                await self._handover.leave(order)
            elif round and not round.ended_at:
                state.leaving = state.leaving or order.leaving
                state.tell_agent(
                    await self._member.ask_root(round, "save", m.AskSave(round.key, order.last), m.SafeStatus)
                )
            else:
                raise PeerError("no round is running")
        except PeerError as error:
            self._agent.send(m.Done(number, str(error).encode(errors="replace").decode()))
        else:
            self._agent.send(m.Done(number))


def _crash(error: BaseException) -> NoReturn:
    """The agent starts another."""
    traceback.print_exception(error)
    os._exit(1)


async def _serve() -> None:
    agent = Channel(*await asyncio.open_connection(sock=socket.socket(fileno=AGENT_FD)))
    try:
        await agent.shake_hands(m.LINK_SERVICE, None, dialled=False)
        _, setup = await agent.receive(tuple[int, m.Setup])
        await Holder(setup, agent).run()
    except ConnectionError:
        os._exit(0)  # at once, whatever threads hang in storage


def main() -> None:
    # Schedulers send these to every process of a job, and the last checkpoint is still to be written.
    for signum in (
        signal.SIGTERM,
        signal.SIGINT,
        signal.SIGHUP,
        signal.SIGQUIT,
        signal.SIGUSR1,
        signal.SIGUSR2,
    ):
        signal.signal(signum, signal.SIG_IGN)
    asyncio.run(_serve())


if __name__ == "__main__":
    main()
