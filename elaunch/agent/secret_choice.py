"""Chooses between the secret that a node has found and none, since the job's other nodes may not share its folder.

A node starts with its secret. To change its choice, it leaves the job and joins again.

Invariants:
- A found secret never travels. A node has it only if it can read the file.
- It is final, and so never given up, once anything shows that the folder is shared, or a round has begun under it.
  So no worker has run, and no checkpoint was made, under a secret that a stranger can end.
- A caller gets a node to give it up only after the nodes that share the folder have had time to come.
- It is given up at most once. A node takes it back, as final, if it is then refused, or if another node shows up in
  the folder before the first round.
- A secret that was given is never given up.
"""

import asyncio
import contextlib
import math
import os
import socket
from collections.abc import AsyncIterator, Callable
from functools import partial

from elaunch.agent.found_secret import FOLDER_TIMEOUT_S, Finder, Found
from elaunch.agent.session import Session
from elaunch.net.calls import SERVICE, call_each
from elaunch.net.channel import Channel, WrongSecret
from elaunch.net.handshake import FoundSecret
from elaunch.rendezvous.config import Plan
from elaunch.rendezvous.coordinators.contract import Coordinator, Txn, Unreachable
from elaunch.rendezvous.protocol.keys.view import decode
from elaunch.rendezvous.protocol.messages import AwaitCompany, Finished
from elaunch.rendezvous.protocol.records import Node, peer_endpoint
from elaunch.secret_file import Signs, note_use
from elaunch.text import printable
from elaunch.threads import FileCalls
from elaunch.timing import boot_time

_KEPT_FOR_LEASES = 2
_LOOK_EVERY_S = 0.2
_SIGN_ANSWERED_WITHIN_S = 1.0
_ANSWER_TIMEOUT_S = 5.0
_ASK_EVERY_S = 0.1


class SecretChoice:
    """Run a session with `plan`, between calls of `start` and `end`."""

    def __init__(self, plan: Plan, finder: Finder, found: Found, say: Callable[[str], None]) -> None:
        self._plan, self._finder, self._say = plan, finder, say
        self._session: Session | None = None
        self._files = FileCalls()
        self._signs: Signs | None = None
        self._kept_sockets: list[socket.socket] = []
        self._round_began = asyncio.Event()
        self._shared_at = -math.inf  # when a sign showed that
        self._was_asked = False
        self._take(found)
        self._used = self._secret  # by the last session
        for problem in found.problems:
            say(printable(problem))

    @property
    def plan(self) -> Plan:
        return self._plan.with_secret(self._secret)

    @contextlib.asynccontextmanager
    async def watching_folder(self) -> AsyncIterator[None]:
        watching = asyncio.create_task(self._watch_until_first_round())
        try:
            yield
        finally:
            self._release_port()
            if not self._round_began.is_set():
                watching.cancel()
            await asyncio.wait([watching])

    def start(self, session: Session) -> None:
        """Call this with each session before it runs, whose secret must be the present one."""
        self._session, self._used = session, self._secret
        secret = self._secret
        secret.give_up, secret.on_request = self._give_up, self._hear_request
        session.on_progress, session.rejoins_if = self._settle, self._tries_again
        if self._found.secret and not secret:  # A node with the same folder may be about to answer its sign.
            session.joins_at = self._found_at + _SIGN_ANSWERED_WITHIN_S

    async def end(self, finished: Finished) -> Finished | None:
        """Takes the end of a session. Returns the agent's, or None if it is to run another."""
        session, used, found = self._session, self._used, self._found
        assert session
        if not (finished.rejoins or self._is_refused(finished)):
            return finished
        mark, keeps_secret = session.other_mark, used and used.is_final
        has_agreed = mark and not keeps_secret and await _ask_to_give_up(self.plan, mark)
        if self._secret is not used:
            pass  # The folder has decided meanwhile.
        elif not (finished.rejoins or has_agreed):
            if used or not found.secret:
                return _explained(finished, found)
            self._say("this node tries its secret again, since the job refuses nodes without one")
            self._choose(found.secret, is_final=True)
        elif not used.is_final:
            self._say("this node does without the secret in its folder, since another node lacks it")
            self._choose(b"")
        else:
            await asyncio.sleep(_LOOK_EVERY_S)
        if last := session.state.job:
            self._plan = self._plan.with_settings(
                first_round=last.round + 1, restarts_spent=last.ledger.restarts
            )
        return None

    def _take(self, found: Found) -> None:
        self._found, self._found_at = found, boot_time()
        self._choose(found.secret, is_final=found.is_final)

    def _choose(self, secret: bytes, *, is_final: bool = False) -> None:
        self._secret = FoundSecret(secret, self._plan.settings.job_id, is_final=is_final)
        self._secret.replaces_another = self._found.replaces_another
        self._secret.kept_sockets = self._kept_sockets

    def _is_refused(self, finished: Finished) -> bool:
        assert self._session
        has_other_secret = self._session.other_mark is not None or self._used.is_disputed
        return finished.problem == "config" and has_other_secret

    def _tries_again(self, finished: Finished) -> bool:
        """A refusal may pass just after a sign, since the job's first node may be about to take the secret back."""
        is_early = boot_time() < self._shared_at + self._plan.settings.lease_ttl_s
        return self._is_refused(finished) and (is_early or not self._used.is_final)

    def _settle(self) -> None:
        """Makes the secret final once the job has a round, a verdict or a second node."""
        assert self._session
        run = self._session.rules.participant.run
        if run.id is None or not (job := run.job):
            return
        lead = run.lead
        if job.node_count or job.verdict or (lead and lead.run == run.id and lead.joined > 1):
            self._used.is_final = True
        if job.node_count or job.verdict:
            self._release_port()
        if job.node_count:
            self._round_began.set()

    def _release_port(self) -> None:
        self._used.kept_sockets = None
        while self._kept_sockets:
            self._kept_sockets.pop().close()

    def _give_up(self) -> None:
        self._settle()
        if not self._used.is_final:
            self._rejoin()

    def _rejoin(self) -> bool:
        """Ends the session, unless the job has had a round. Returns whether there can be another."""
        if self._session:
            self._settle()
        if self._session and not self._round_began.is_set():
            self._session.leave_to_rejoin()
        return not self._round_began.is_set()

    def _hear_request(self) -> None:
        assert self._session
        settings = self._plan.settings
        kept_until = self._found_at + min(
            _KEPT_FOR_LEASES * settings.lease_ttl_s, settings.join_timeout_s / 2
        )
        self._settle()
        if boot_time() >= kept_until:
            self._give_up()
        elif not (self._used.is_final or self._was_asked):
            self._was_asked = True
            # A round would make the secret final, and the caller may be a node with a folder of its own.
            self._session.driver.post(AwaitCompany(kept_until + settings.lease_ttl_s))
            self._say(
                f"a caller lacks the secret in this node's folder. Unless a node that has it comes within "
                f"{kept_until - boot_time():.0f} s, the job will run without one. A token spares you this wait."
            )

    async def _watch_until_first_round(self) -> None:
        watching = asyncio.create_task(self._watch())
        try:
            await self._round_began.wait()
            if self._used and not self._found.is_home:
                await self._note_use()
        finally:
            watching.cancel()
            await asyncio.wait([watching])
            with contextlib.suppress(OSError):  # A sign that stays behind never counts again.
                if self._signs:
                    await self._files.run(self._signs.remove)

    async def _watch(self) -> None:
        while self._found.may_come_back:
            await asyncio.sleep(self._plan.settings.lease_ttl_s)
            if (found := await self._finder.find()).secret and self._rejoin():
                self._say("this node's folder works again, so it starts over with the secret there")
                self._take(found)
        if self._found.secret and not self._found.is_final:
            # In a folder that takes no signs, only joining shows that it is shared.
            with contextlib.suppress(OSError):
                await self._watch_signs(self._found)

    async def _watch_signs(self, found: Found) -> None:
        run = partial(self._files.run, timeout_s=FOLDER_TIMEOUT_S)
        machine = os.environ.get("SLURMD_NODENAME", "")
        signs = self._signs = await run(
            partial(Signs, found.folder, found.secret, self._plan.settings.job_id, machine)
        )
        await run(signs.leave)
        while not any(seen := await run(signs.look)):
            await asyncio.sleep(_LOOK_EVERY_S)
        self._shared_at = boot_time()
        if self._secret:
            self._secret.is_final = True
        elif self._rejoin():
            self._say("this node takes its secret back, since another node shares its folder")
            self._choose(found.secret, is_final=True)
        await run(signs.leave)  # The other node takes our first for an old one.
        if seen[1] and found.is_home:
            await self._note_use()

    async def _note_use(self) -> None:
        # Another node may have been first, or the folder takes no checkpoint either.
        with contextlib.suppress(OSError):
            await self._files.run(partial(note_use, self._found.folder), FOLDER_TIMEOUT_S)


def _explained(refusal: Finished, found: Found) -> Finished:
    """Explains a job's refusal of this node. If storage is the cause, a new start may mend it."""
    why = (
        f"{refusal.why} If the job was given no token, it has made one in a folder that its nodes share: "
        "give this node the same folder, and run it as the same user. Nodes that share none need a token."
    )
    return Finished(problem="node" if found.may_come_back else "config", why=why)


async def _ask_to_give_up(plan: Plan, mark: str) -> bool:
    """Asks the nodes on etcd whose secret has this mark to give it up. Returns whether they have all left.

    With the embedded coordinator, dialling that is the same request.
    """
    coordinator, none = plan.open_coordinator(lambda _: None), FoundSecret(b"", plan.settings.job_id)

    async def ask(node: Node) -> None:
        async with asyncio.timeout(_ANSWER_TIMEOUT_S):
            (await Channel.connect(peer_endpoint(node), SERVICE, none)).close()

    ends_at = boot_time() + plan.settings.join_timeout_s
    silent_until = boot_time() + plan.settings.lease_lapse_s
    try:
        while nodes := await _nodes_with(coordinator, plan, mark):
            answers = await call_each([node for node in nodes if node.peer_port], ask)
            if any(isinstance(answer, ConnectionResetError) for answer in answers):  # It may yet agree.
                silent_until = boot_time() + plan.settings.lease_lapse_s
            is_refused = any(isinstance(answer, WrongSecret) for answer in answers)
            if is_refused or boot_time() > min(silent_until, ends_at):
                return False
            await asyncio.sleep(_ASK_EVERY_S)
    except Unreachable:
        pass  # The next session waits for etcd, and says so.
    finally:
        await coordinator.close()
    return True


async def _nodes_with(coordinator: Coordinator, plan: Plan, mark: str) -> list[Node]:
    result = await coordinator.commit(Txn(reads=(plan.settings.keys.live,)), _ANSWER_TIMEOUT_S)
    nodes: list[Node] = [decode(entry.key, entry.value or b"", Node) for entry in result.entries]
    return [node for node in nodes if node.token_mark == mark]
