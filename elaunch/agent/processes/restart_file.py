"""Tells the rules whether this node sees the file of --restart-file."""

import asyncio
import os
from collections.abc import Callable
from functools import partial

from elaunch.rendezvous.protocol.messages import Message, RestartFileSeen
from elaunch.threads import FileCalls

LOOK_EVERY_S = 1.0


class RestartFile:
    def __init__(self, path: str, post: Callable[[Message], None], say: Callable[[str], None]) -> None:
        self._path, self._post, self._say = path, post, say
        self._files = FileCalls()
        self._has_complained = False

    async def look(self) -> None:
        """Posts what this node sees now.

        A file that cannot be looked up counts as there, since a script that starts afresh would overwrite it.
        """
        try:
            await self._files.run(partial(os.stat, self._path))
            exists = True
        except (FileNotFoundError, NotADirectoryError):
            exists = False
        except OSError as error:
            exists = True
            if not self._has_complained:
                self._has_complained = True
                self._say(
                    f"cannot tell whether {self._path} exists ({error.strerror or error}), "
                    "so the script gets --restart-args"
                )
        self._post(RestartFileSeen(exists))

    async def watch(self, is_idle: Callable[[], bool]) -> None:
        """Keeps the answer fresh while the node waits, since a user may add or remove the file during a hold."""
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            if is_idle():
                await self.look()
