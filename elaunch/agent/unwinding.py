"""Finds a rank that has raised, and is still cleaning up while its peers already crash for lack of it."""

import asyncio
import contextlib
import os

from elaunch.agent.processes.context import ProcessContext
from elaunch.agent.watch.capture import condition_of
from elaunch.worker import folder

_PATIENCE_S = 0.25  # a rank that sits in C code never answers
_LOOK_EVERY_S = 0.005


async def ask_for_exceptions(context: ProcessContext) -> None:
    """Has each running worker write down the exception that it is handling, if any."""
    asked = [worker for worker in context.running() if condition_of(worker).has_handler]
    context.signal(folder.UNWINDING_SIGNAL, asked, whole_group=False)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_S):
            for worker in asked:
                while worker.exitcode is None and not os.path.exists(f"{worker.folder}/{folder.UNWINDING}"):
                    await asyncio.sleep(_LOOK_EVERY_S)
