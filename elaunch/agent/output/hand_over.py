"""Passes the streams that are still open at the end of a job on to the relay."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence

from elaunch.agent.output import relay
from elaunch.agent.output.console import CONSOLE_ENDS_VARIABLE
from elaunch.agent.output.files import LogFile
from elaunch.agent.output.lines import ConsoleLines
from elaunch.agent.output.stream import Sink
from elaunch.agent.output.writer import STALL_S

_START_TIMEOUT_S = 30.0


def hand_over(sources: Mapping[int, Sequence[Sink]], environment: Mapping[str, str]) -> str:
    """Starts the relay, and closes the descriptors. It blocks.

    Returns the path of a file, if one has to stand in for the console.
    """
    routes, stand_in = [], ""
    with contextlib.ExitStack() as stack:
        for source in sources:
            stack.callback(os.close, source)
        for writer in {sink.writer for sinks in sources.values() for sink in sinks}:
            writer.drain(STALL_S)  # What the agent has read comes first.
        for source, sinks in sources.items():
            log = next((sink.path for sink in sinks if isinstance(sink, LogFile)), None)
            shown = next((sink for sink in sinks if isinstance(sink, ConsoleLines)), None)
            console = None
            if shown and os.environ.get(CONSOLE_ENDS_VARIABLE):
                if not log:
                    log = stand_in = stand_in or _new_file()
            elif shown and shown.destination.fd >= 0:
                console = os.dup(shown.destination.fd)
                stack.callback(os.close, console)
            routes.append(relay.Route(source, console, os.fsdecode(shown.prefix) if shown else "", log))
        subprocess.run(
            [sys.executable, "-I", "-S", relay.__file__, json.dumps(routes)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[*sources, *(route.console for route in routes if route.console is not None)],
            env=environment,
            start_new_session=True,
            timeout=_START_TIMEOUT_S,
            check=True,
        )
    return stand_in


def _new_file() -> str:
    """Makes a private file. If there is no room for one, the processes matter more than their output."""
    try:
        fd, path = tempfile.mkstemp(prefix="elaunch_output_", suffix=".log")
    except OSError:
        return os.devnull
    os.close(fd)
    return path
