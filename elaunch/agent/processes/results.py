"""The values that a round's functions returned."""

import asyncio
import os
from collections.abc import Callable
from typing import Any

from elaunch.agent.failures.diagnosis import Diagnosis
from elaunch.agent.processes.context import ProcessContext
from elaunch.threads import in_thread
from elaunch.worker import folder


class Results:
    """Loaded on a thread: unpickling may import torch, and the agent has a lease to keep meanwhile."""

    def __init__(self, context: ProcessContext, diagnosis: Diagnosis, load: Callable[[bytes], Any]) -> None:
        self._context, self._diagnosis, self._load = context, diagnosis, load
        self._loading: asyncio.Future[dict[int, Any]] | None = None

    def by_rank(self) -> dict[int, Any] | None:
        """Call it once all workers have succeeded. None while loading; the context announces the end of that."""
        if not self._context.program.returns_value:
            return dict.fromkeys(worker.rank for worker in self._context.workers)
        if self._loading is None:
            self._loading = in_thread(self._load_all)
            self._loading.add_done_callback(lambda _: self._context.on_change())
        return self._loading.result() if self._loading.done() else None

    def _load_all(self) -> dict[int, Any]:
        values = {}
        for worker in self._context.workers:
            try:
                with open(os.path.join(worker.folder, folder.RESULT), "rb") as file:
                    values[worker.rank] = self._load(file.read())
            except Exception as error:
                summary = f"returned a value that cannot be unpickled: {error!r}"
                self._diagnosis.declare(self._diagnosis.failure_of(worker, 1, summary, fatal=True))
        return values
