"""The sockets in each worker's folder, on which the agent takes one call from that worker."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable

from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.agent.scope import Scope

Handler = Callable[[ProcessContext, WorkerProcess, socket.socket], Awaitable[None]]


class WorkerListeners:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._handlers: dict[tuple[str, socket.SocketKind], Handler] = {}
        self._listeners: list[socket.socket] = []
        self._accepting: list[asyncio.Task[None]] = []

    def serve(self, name: str, kind: socket.SocketKind, handler: Handler) -> None:
        """Has `handler` take each worker's call. It owns the connection, and is cancelled with the round."""
        self._handlers[name, kind] = handler

    async def listen(self, context: ProcessContext) -> None:
        """Opens the sockets, before the workers start. If that fails, they go on without making their calls."""
        wanted = [(worker, key) for worker in context.workers for key in self._handlers]
        with contextlib.suppress(OSError):
            self._listeners = await context.files.run(lambda: [_listen(w.folder, *key) for w, key in wanted])
            for (worker, key), listener in zip(wanted, self._listeners, strict=True):
                accepting = _accept(context, worker, listener, self._handlers[key])
                self._accepting.append(self._scope.start(accepting))

    async def stop_listening(self) -> None:
        accepting, listeners = self._accepting, self._listeners
        self._accepting, self._listeners = [], []
        for task in accepting:
            task.cancel()
        if accepting:
            await asyncio.wait(accepting)
        for listener in listeners:
            listener.close()


async def _accept(
    context: ProcessContext, worker: WorkerProcess, listener: socket.socket, handler: Handler
) -> None:
    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
    await handler(context, worker, connection)


def _listen(worker_folder: str, name: str, kind: socket.SocketKind) -> socket.socket:
    """Listens in the worker's folder through a descriptor, since its path may be too long for a socket's."""
    with contextlib.ExitStack() as on_error, contextlib.ExitStack() as always:
        always.callback(os.close, directory := os.open(worker_folder, os.O_PATH))
        listener = on_error.enter_context(socket.socket(socket.AF_UNIX, kind))
        listener.bind(f"/proc/self/fd/{directory}/{name}")
        listener.listen(1)
        listener.setblocking(False)
        on_error.pop_all()
    return listener
