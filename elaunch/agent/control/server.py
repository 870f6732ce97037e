"""The service that listens for elaunchctl. It loads the verbs at the first request."""

import socket
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from elaunch.agent.control.address import VERB, is_own_user, new_address
from elaunch.agent.rounds import LocalRound
from elaunch.agent.scope import Scope
from elaunch.agent.service import LocalNode, Service
from elaunch.net.calls import SERVICE, Peers
from elaunch.net.channel import Channel
from elaunch.net.listener import Listener
from elaunch.net.tree import Query
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Job, Report, RoundEnd
from elaunch.threads import preload

if TYPE_CHECKING:
    from elaunch.agent.control.verbs import Verbs

_LINGER_S = 0.5  # for a follower to fetch a rank's last output
_NOT_YOURS = "this job is another user's, or another container's. Give its rendezvous flags and its token."


class ControlServer(Service):
    title = "elaunchctl's server"

    def __init__(self, node: LocalNode, scope: Scope) -> None:
        super().__init__(node, scope)
        self._last_failed_end: RoundEnd | None = None  # the job record forgets it at the next resize
        self._verbs: Verbs | None = None
        self._local = Peers(None, node.say)
        self._listener = Listener(SERVICE, None, self._serve_own_user, node.say)

    async def open(self) -> None:
        self.serve(VERB, msgspec.Raw, partial(self._answer, local=False))
        self.serve(VERB, msgspec.Raw, partial(self._answer, local=True), on=self._local)
        self.offer_lazily(VERB, self._load_query)
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.bind(self.node.unit.address if self.node.unit else new_address())
        except OSError as error:
            sock.close()
            self.node.say(f"cannot make a local socket ({error}), so elaunchctl needs the rendezvous flags")
        else:
            await self._listener.start(sock)

    def job_changed(self, job: Job) -> None:
        if job.last_end and job.last_end.failure:
            self._last_failed_end = job.last_end

    async def round_over(self, round: LocalRound, report: Report) -> None:
        if self._verbs:
            self._verbs.feeds.round_over()

    async def close(self, finished: Finished | None) -> None:
        await self._listener.close(_LINGER_S if self._verbs else 0)
        self.node.peers.hang_up()  # a relay may have dialled since the driver closed them

    async def _serve_own_user(self, channel: Channel) -> None:
        if is_own_user(channel.socket):
            await self._local.serve(channel)
        else:
            channel.send((_NOT_YOURS, None))

    async def _answer(self, body: msgspec.Raw, local: bool) -> object:
        return await (await self._load_verbs()).answer(body, local)

    async def _load_query(self) -> Query[Any, Any]:
        return (await self._load_verbs()).query

    async def _load_verbs(self) -> "Verbs":
        await preload("elaunch.agent.control.verbs")
        from elaunch.agent.control.verbs import Verbs

        self._verbs = self._verbs or Verbs(self.node, lambda: self._last_failed_end)
        return self._verbs
