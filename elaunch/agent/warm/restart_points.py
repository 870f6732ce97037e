"""The paused forks that workers leave at `restart_from_here()`, one for each local rank."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable

from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.agent.scope import Scope
from elaunch.agent.warm.forking import ForkChannel, Parent, TemplateError
from elaunch.worker import folder


class RestartPoints:
    def __init__(self, scope: Scope, say: Callable[[str], None]) -> None:
        self._scope, self._say = scope, say
        self._points: dict[int, Parent] = {}
        self._refusals: dict[int, str] = {}  # why a rank has left none
        self._announced: set[str] = set()
        self._listeners: list[socket.socket] = []
        self._accepting: list[asyncio.Task[None]] = []

    async def listen(self, context: ProcessContext) -> None:
        """Call it before the workers start."""
        with contextlib.suppress(OSError):  # the call then does nothing
            self._listeners = await context.files.run(lambda: [_listen(w.folder) for w in context.workers])
            for worker, listener in zip(context.workers, self._listeners, strict=True):
                self._accepting.append(self._scope.start(self._accept(context, worker, listener)))

    async def stop_listening(self) -> None:
        accepting, listeners = self._accepting, self._listeners
        self._accepting, self._listeners = [], []
        for task in accepting:
            task.cancel()
        if accepting:
            await asyncio.wait(accepting)
        for listener in listeners:
            listener.close()

    async def start_workers(self, context: ProcessContext, forbidden: str) -> str:
        """Says why some worker that has called the function must start from the top."""
        reasons, self._refusals = list(self._refusals.values()), {}
        if forbidden and self._points:
            self.discard()
            return forbidden
        starts = [self._start(context, w) for w in context.workers if w.local_rank in self._points]
        return next(filter(None, reasons + await asyncio.gather(*starts)), "")

    def discard(self) -> None:
        while self._points:
            self._points.popitem()[1].end()

    async def _start(self, context: ProcessContext, worker: WorkerProcess) -> str:
        request = (context.program.arguments_of(worker.local_rank), worker.variables)
        try:
            await self._points[worker.local_rank].fork(context, [worker], request)
        except TemplateError as error:
            self._points.pop(worker.local_rank).end()
            return str(error)
        return ""

    async def _accept(self, context: ProcessContext, worker: WorkerProcess, listener: socket.socket) -> None:
        connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        point = Parent(
            context.keeper, "the process that waits at restart_from_here()", ForkChannel(connection)
        )
        try:
            kind, detail = await point.channel.receive()
            if kind == "unfit":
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


def _listen(worker_folder: str) -> socket.socket:
    """Through a descriptor, since the folder's path may be too long for a socket's."""
    with contextlib.ExitStack() as on_error, contextlib.ExitStack() as always:
        always.callback(os.close, directory := os.open(worker_folder, os.O_PATH))
        listener = on_error.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        listener.bind(f"/proc/self/fd/{directory}/{folder.RESTART_POINT}")
        listener.listen(1)
        listener.setblocking(False)
        on_error.pop_all()
    return listener
