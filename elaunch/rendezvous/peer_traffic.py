"""The driver's I/O with other agents: the rules' questions and answers, and the links that show a death."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from elaunch.endpoints import is_loopback
from elaunch.net.calls import PeerError, Peers, call_each
from elaunch.net.channel import WrongService
from elaunch.net.links import Links, LinkState
from elaunch.rendezvous.coordinators.contract import Coordinator
from elaunch.rendezvous.protocol.messages import (
    Answer,
    Answered,
    Ask,
    Asked,
    KeepLinks,
    LinkChanged,
    Message,
    PingLinks,
    Question,
    SendAnswer,
)
from elaunch.rendezvous.protocol.records import Member, peer_endpoint

_VERB = "confirm"


class PeerTraffic:
    def __init__(
        self,
        peers: Peers,
        coordinator: Coordinator,
        post: Callable[[Message], None],
        start: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        self._peers, self._coordinator, self._post, self._start = peers, coordinator, post, start
        self._answers: dict[int, asyncio.Future[Answer]] = {}  # by the identity of the event
        self._links: Links | None = None
        self._link_tasks: dict[Member, asyncio.Task[None]] = {}
        peers.offer(_VERB, Question, self._answer)

    def ask(self, asks: Sequence[Ask]) -> None:
        async def ask_all() -> None:
            await call_each(asks, self._ask)

        if asks:
            self._start(ask_all())

    def perform(self, command: SendAnswer | KeepLinks | PingLinks) -> None:
        if isinstance(command, KeepLinks):
            self._keep_links(command)
        elif isinstance(command, SendAnswer):
            if (answer := self._answers.get(id(command.asked))) and not answer.done():
                answer.set_result(command.answer)
        elif self._links:
            self._links.ping()

    def say_goodbye(self) -> None:
        if self._links:
            self._links.say_goodbye()

    def _keep_links(self, order: KeepLinks) -> None:
        self._links = self._links or Links(self._peers, order.node)
        for member in self._link_tasks.keys() - set(order.members):
            self._link_tasks.pop(member).cancel()
        for member in order.members:
            if member not in self._link_tasks:
                report = partial(self._report_link, member.id)
                self._link_tasks[member] = self._start(
                    self._links.keep(peer_endpoint(member), member.id, report)
                )

    def _report_link(self, node: str, state: LinkState) -> None:
        self._post(LinkChanged(node, state))

    async def _ask(self, ask: Ask) -> None:
        endpoint = peer_endpoint(ask.member)
        answer: Answer | None = None
        try:
            answer = await self._peers.call(endpoint, _VERB, ask.question, Answer, ask.timeout_s)
        except (ConnectionRefusedError, WrongService):
            # Our own loopback says nothing about a node that published its own.
            if not is_loopback(endpoint.host) or is_loopback(self._coordinator.local_address or ""):
                answer = Answer("absent")
        except (OSError, PeerError):
            pass
        self._post(Answered(ask, answer))

    async def _answer(self, question: Question) -> Answer:
        asked = Asked(question)
        answer = self._answers[id(asked)] = asyncio.Future[Answer]()
        try:
            self._post(asked)
            return await answer
        finally:
            del self._answers[id(asked)]
