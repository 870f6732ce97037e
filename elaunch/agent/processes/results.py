"""The values that a round's functions returned."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.threads import in_thread, within
from elaunch.worker import folder

LOAD_TIMEOUT_S = 600.0


class Results:
    """Loads the values on a thread, since unpickling may import torch, and the agent has a lease to keep."""

    def __init__(
        self,
        context: ProcessContext,
        load: Callable[[bytes], Any],
        fail: Callable[[WorkerProcess, str], None],
    ) -> None:
        self._context, self._load, self._fail = context, load, fail
        self._loading: asyncio.Task[dict[int, Any]] | None = None

    def by_rank(self) -> dict[int, Any] | None:
        """Returns the values of workers that have all succeeded, or None until `on_change` says they are loaded."""
        if not self._context.program.returns_value:
            return dict.fromkeys(worker.rank for worker in self._context.workers)
        if self._loading is None:
            self._loading = asyncio.create_task(self._load_all())
            self._loading.add_done_callback(lambda _: self._context.on_change())
        return self._loading.result() if self._loading.done() else None

    def close(self) -> None:
        if self._loading:
            self._loading.cancel()

    async def _load_all(self) -> dict[int, Any]:
        values = {}
        for worker in self._context.workers:
            try:
                values[worker.rank] = await within(in_thread(partial(self._read, worker)), LOAD_TIMEOUT_S)
            except TimeoutError:
                self._fail(worker, f"returned a value that could not be read within {LOAD_TIMEOUT_S:g} s")
                break
            except Exception as error:
                self._fail(worker, f"returned a value that cannot be unpickled: {error!r}")
        return values

    def _read(self, worker: WorkerProcess) -> Any:
        return self._load(Path(worker.folder, folder.RESULT).read_bytes())
