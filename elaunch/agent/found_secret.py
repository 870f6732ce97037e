"""Looks for the secret of a job of several nodes that was given none, in the folders that its nodes may share."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from elaunch.agent import user_cache
from elaunch.agent.declaration import Feature
from elaunch.agent.host import Host
from elaunch.secret_file import NotPrivate, is_networked, replaces_another, secret_in, was_used
from elaunch.threads import FileCalls

FOLDER_TIMEOUT_S = 10.0

_LASTING = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR)


class Found(NamedTuple):
    secret: bytes = b""
    folder: str = ""
    is_home: bool = False  # Its secret serves unrelated jobs on any nodes.
    is_final: bool = False
    replaces_another: bool = False
    problems: tuple[str, ...] = ()  # why there is no secret
    may_come_back: bool = False  # A folder has failed in a way that may pass.


def home_folder() -> str:
    """Returns where jobs under Slurm keep a secret. Slurm gives a job none, but its nodes usually share a home."""
    return user_cache.folder("secrets")


class Finder:
    def __init__(self, host: Host, features: Sequence[Feature]) -> None:
        self._folders = [(locate, FileCalls()) for locate in _folders(host, features)]

    async def find(self) -> Found:
        """Returns the secret of the first folder that can keep one."""
        problems, may_come_back = [], False
        for locate, files in self._folders:
            folder = "the job's folder"
            try:
                if located := await files.run(locate, FOLDER_TIMEOUT_S):
                    folder = located
                    return await files.run(partial(_find_in, folder, locate is home_folder), FOLDER_TIMEOUT_S)
            except NotPrivate as error:
                problems.append(f"no secret can be kept in {folder}: {error}")
            except OSError as error:
                problems.append(f"no secret can be kept in {folder}: {error.strerror or error}")
                may_come_back |= error.errno not in _LASTING
        return Found(problems=tuple(problems), may_come_back=may_come_back)


def _find_in(folder: str, is_home: bool) -> Found:
    secret = secret_in(folder, make=True) or b""
    # Some users give each node a cache of its own on shared storage.
    may_be_own = is_home and bool(os.environ.get("XDG_CACHE_HOME"))
    is_final = was_used(folder) or (not may_be_own and is_networked(folder))
    return Found(secret, folder, is_home, is_final, replaces_another(folder))


def _folders(host: Host, features: Sequence[Feature]) -> Iterator[Callable[[], str | None]]:
    for shared in filter(None, (feature.shared_folder for feature in features)):
        if value := getattr(host.group.spec, shared.option):
            yield partial(shared.for_secret, value)
    if "SLURM_STEP_ID" in os.environ:
        yield home_folder
