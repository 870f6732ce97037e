"""Finds a rank that has raised, and is still cleaning up while its peers already crash for lack of it."""

import asyncio
import contextlib
import os
import time
from functools import partial

from elaunch.agent.processes.condition import condition_of
from elaunch.agent.processes.context import ProcessContext
from elaunch.worker import folder

_PATIENCE_S = 0.25  # a rank that sits in C code never answers
_PATIENCE_ONCE_BEGUN_S = 2.0  # a traceback quotes source files, which may be on a slow disk
_LOOK_EVERY_S = 0.005


async def ask_for_exceptions(context: ProcessContext) -> None:
    """Has each running worker write down the exception that it is handling, if any."""
    asked = [worker for worker in context.running() if condition_of(worker).has_handler]
    context.signal(folder.UNWINDING_SIGNAL, asked, whole_group=False)
    asked_at = time.monotonic()
    with contextlib.suppress(TimeoutError):
        for worker in asked:
            look = partial(_patience_s, os.path.join(worker.folder, folder.UNWINDING))
            while worker.exitcode is None and await context.files.run(look) > time.monotonic() - asked_at:
                await asyncio.sleep(_LOOK_EVERY_S)


def _patience_s(answer: str) -> float:
    """Returns how long to wait for an answer. It looks for the partial file first, which is renamed to it."""
    if os.path.exists(answer + ".partial"):
        return _PATIENCE_ONCE_BEGUN_S
    return 0 if os.path.exists(answer) else _PATIENCE_S
