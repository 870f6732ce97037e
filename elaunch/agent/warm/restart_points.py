"""The paused forks that workers leave at `restart_from_here()`, one for each local rank."""

import asyncio
import contextlib
import os
import shutil
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path

from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.agent.warm.forking import ForkChannel, Parent, TemplateError
from elaunch.agent.warm.listeners import WorkerListeners
from elaunch.threads import in_thread
from elaunch.worker import folder


class RestartPoints:
    def __init__(self, listeners: WorkerListeners, say: Callable[[str], None]) -> None:
        self._say = say
        self._points: dict[int, Parent] = {}
        self._refusals: dict[int, str] = {}  # why a rank has left none
        self._announced: set[str] = set()
        self._watch_from_the_start = False
        self._temporary_folders: dict[int, list[str]] = {}  # which a set-up made, and its workers leave to us
        self._removals: set[asyncio.Future[None]] = set()
        listeners.serve(folder.RESTART_POINT, socket.SOCK_SEQPACKET, self._take_over)

    async def start_workers(self, context: ProcessContext, forbidden: str) -> str:
        """Forks each worker that has a restart point. Returns why one that asked for it starts from the top, if any."""
        reasons, self._refusals = list(self._refusals.values()), {}
        if forbidden and self._points:
            self.discard()
            reasons = [forbidden]
        starts = [self._start(context, w) for w in context.workers if w.local_rank in self._points]
        reasons += await asyncio.gather(*starts)
        self.remove_unused_folders()
        if self._watch_from_the_start:
            marks = [Path(os.path.join(w.folder, folder.WATCH_SET_UP)) for w in context.workers]
            with contextlib.suppress(OSError):  # the workers then refuse again
                await context.files.run(lambda: list(map(Path.touch, marks)))
        return next(filter(None, reasons), "")

    def discard(self) -> None:
        while self._points:
            self._points.popitem()[1].end()

    def remove_unused_folders(self) -> None:
        """Removes the temporary folders of restart points that are gone. No earlier round's worker may be running."""
        for local_rank in self._temporary_folders.keys() - self._points.keys():
            for path in self._temporary_folders.pop(local_rank):
                self._removals.add(removal := in_thread(partial(shutil.rmtree, path, ignore_errors=True)))
                removal.add_done_callback(self._removals.discard)

    def temporary_folders(self) -> list[str]:
        return [path for paths in self._temporary_folders.values() for path in paths]

    async def wait_for_removals(self) -> None:
        await asyncio.gather(*self._removals)

    async def _start(self, context: ProcessContext, worker: WorkerProcess) -> str:
        request = (context.program.arguments_of(worker.local_rank), worker.variables)
        try:
            await self._points[worker.local_rank].fork(context, [worker], request)
        except TemplateError as error:
            self._points.pop(worker.local_rank).end()
            return str(error)
        return ""

    async def _take_over(
        self, context: ProcessContext, worker: WorkerProcess, connection: socket.socket
    ) -> None:
        point = Parent(
            context.keeper, "the process that waits at restart_from_here()", ForkChannel(connection)
        )
        try:
            kind, detail = await point.channel.receive()
            if kind == "folders":
                self._temporary_folders[worker.local_rank] = detail
                point.channel.send("taken")
                kind, detail = await point.channel.receive()
            if kind == "unwatched":
                self._watch_from_the_start, self._refusals[worker.local_rank] = True, detail
            elif kind == "unfit":
                self._refusals[worker.local_rank] = detail
                self._announce(f"restart_from_here() has no effect: {detail}")
            elif await point.claim(detail):
                self._points[worker.local_rank] = point
                if len(self._points) == len(context.workers):
                    self._announce("later rounds will start at restart_from_here()")
        except OSError:
            pass  # the worker was killed just then
        finally:
            if point is not self._points.get(worker.local_rank):
                point.end()

    def _announce(self, text: str) -> None:
        if text not in self._announced:
            self._announced.add(text)
            self._say(text)
