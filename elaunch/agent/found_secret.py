"""The secret of a job of several nodes that was given none.

A node cannot always tell whether the others share its folder. So it starts with the secret that it finds there, and
gives that up if it meets a node without it: it leaves, and joins again with no secret.

Invariants:
- A found secret never travels. A node has it only if it can read the file.
- It is final, and so never given up, once anything shows that the folder is shared, or a round has begun under it.
  So no worker has run, and no checkpoint was made, under a secret that a stranger can end.
- It is given up at most once. A node that is then refused takes it back, as final.
- A secret that was given is never given up.
"""

import asyncio
import contextlib
import errno
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from elaunch.agent import user_cache
from elaunch.agent.declaration import Feature
from elaunch.agent.host import Host
from elaunch.net.calls import SERVICE, call_each
from elaunch.net.channel import Channel, WrongSecret
from elaunch.net.handshake import FoundSecret
from elaunch.rendezvous.config import Plan
from elaunch.rendezvous.coordinators.contract import Coordinator, Txn, Unreachable
from elaunch.rendezvous.protocol.keys.view import decode
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Node, peer_endpoint
from elaunch.secret_file import NotPrivate, is_networked, note_use, secret_in, was_used
from elaunch.text import printable
from elaunch.threads import FileCalls
from elaunch.timing import boot_time

_FOLDER_TIMEOUT_S = 10.0
_ANSWER_TIMEOUT_S = 5.0
_ASK_EVERY_S = 0.1
_LASTING = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR)


class Found(NamedTuple):
    secret: bytes = b""
    may_come_back: bool = False  # The folder has failed in a way that may pass.
    is_final: bool = False
    folder: str = ""  # It is empty for a home, whose secret serves unrelated jobs on any nodes.

    def for_job(self, job_id: str) -> FoundSecret:
        secret = FoundSecret(self.secret, job_id, is_final=self.is_final)
        secret.note_use = self._note_use if self.folder else None
        return secret

    async def _note_use(self) -> None:
        with contextlib.suppress(
            OSError
        ):  # Another node was first, or the folder takes no checkpoint either.
            await FileCalls().run(partial(note_use, self.folder), _FOLDER_TIMEOUT_S)

    def refused(self, finished: Finished) -> Finished:
        """Explains a job's refusal of this node. If storage is the cause, a new start may mend it."""
        why = (
            f"{finished.why} If the job was given no token, it has made one in a folder that its nodes share: "
            "give this node the same folder, and run it as the same user. Nodes that share none need a token."
        )
        return Finished(problem="node" if self.may_come_back else "config", why=why)


def home_folder() -> str:
    """Returns where jobs under Slurm keep a secret. Slurm gives a job none, but its nodes usually share a home."""
    return user_cache.folder("secrets")


async def find(host: Host, features: Sequence[Feature]) -> Found:
    """Returns the secret of the first folder that can keep one, or says why there is none."""
    problems, may_come_back = [], False
    for locate in _folders(host, features):
        files, folder = FileCalls(), "the job's folder"
        try:
            if located := await files.run(locate, _FOLDER_TIMEOUT_S):
                folder = located
                return await files.run(partial(_find_in, folder, locate is home_folder), _FOLDER_TIMEOUT_S)
        except NotPrivate as error:
            problems.append(f"no secret can be kept in {folder}: {error}")
        except OSError as error:
            problems.append(f"no secret can be kept in {folder}: {error.strerror or error}")
            may_come_back |= error.errno not in _LASTING
    for problem in problems:
        host.console.say(printable(problem))
    return Found(b"", may_come_back)


def _find_in(folder: str, is_home: bool) -> Found:
    secret = secret_in(folder, make=True) or b""
    if is_home:  # Some users give each node a cache of its own on shared storage.
        return Found(secret, is_final=not os.environ.get("XDG_CACHE_HOME") and is_networked(folder))
    return Found(secret, is_final=was_used(folder) or is_networked(folder), folder=folder)


def _folders(host: Host, features: Sequence[Feature]) -> Iterator[Callable[[], str | None]]:
    for shared in filter(None, (feature.shared_folder for feature in features)):
        if value := getattr(host.group.spec, shared.option):
            yield partial(shared.for_secret, value)
    if "SLURM_STEP_ID" in os.environ:
        yield home_folder


async def ask_to_give_up(plan: Plan, mark: str) -> bool:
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
            if any(isinstance(answer, ConnectionResetError) for answer in answers):  # It has agreed.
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
