"""The companion that listens for elaunchctl. It loads the verbs at the first request."""

import os
import socket
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from elaunch.agent.companion import Companion, LocalRound
from elaunch.agent.control.address import VERB, new_address, peer_uid
from elaunch.net.calls import SERVICE, Peers
from elaunch.net.channel import Channel
from elaunch.net.listener import Listener
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Job, Report, RoundEnd

if TYPE_CHECKING:
    from elaunch.agent.control.verbs import Verbs
    from elaunch.agent.session import Session

_LINGER_S = 0.5  # for a follower to fetch a rank's last output


class ControlServer(Companion):
    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self.last_failed_end: RoundEnd | None = None  # the job record forgets it at the next resize
        self.closing = False
        self._verbs: Verbs | None = None
        self._local = Peers(None, session.say)
        self._listener = Listener(SERVICE, None, self._serve_own_user, session.say)

    async def open(self) -> None:
        self.session.peers.offer(VERB, msgspec.Raw, partial(self._answer, local=False))
        self._local.offer(VERB, msgspec.Raw, partial(self._answer, local=True))
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.bind(new_address())
        except OSError as error:
            sock.close()
            self.session.say(
                f"cannot make a local socket ({error}), so elaunchctl needs the rendezvous flags"
            )
        else:
            await self._listener.start(sock)

    def job_changed(self, job: Job) -> None:
        if job.last_end and job.last_end.failure:
            self.last_failed_end = job.last_end

    def round_over(self, round: LocalRound, report: Report) -> None:
        if self._verbs:
            self._verbs.feeds.round_over()

    async def close(self, finished: Finished | None) -> None:
        self.closing = True
        await self._listener.close(_LINGER_S if self._verbs else 0)
        self.session.peers.hang_up()  # a relay may have dialled since the driver closed them

    async def _serve_own_user(self, channel: Channel) -> None:
        if peer_uid(channel.socket) == os.geteuid():
            await self._local.serve(channel)
        else:
            channel.send(("this job is another user's. Give its rendezvous flags and its token.", None))

    async def _answer(self, body: msgspec.Raw, local: bool) -> object:
        from elaunch.agent.control.verbs import Verbs

        self._verbs = self._verbs or Verbs(self)
        return await self._verbs.answer(body, local)
