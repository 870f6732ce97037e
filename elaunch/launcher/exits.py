"""How the commands end: one message, no traceback, and a status that says what kind of end it was."""

import atexit
import contextlib
import os
import re
import signal
import sys
from typing import NoReturn

import click
from click.core import ParameterSource

from elaunch.agent.limits import naming_limits
from elaunch.agent.local import FLUSH_TIMEOUT_S
from elaunch.agent.output import Console
from elaunch.agent.types import SignalException
from elaunch.errors import ConfigError, NodeError, NotStoredError
from elaunch.rendezvous import RendezvousError

BAD_USAGE = 2


def run_command(command: click.Command, name: str) -> NoReturn:
    """Runs a command and exits with the status that it returns, or with a message and status for its error."""
    try:
        with naming_limits():
            sys.exit(command.main(prog_name=name, standalone_mode=False))
    except click.UsageError as error:
        message, status = _explain(error, name), BAD_USAGE
    except (NodeError, RendezvousError) as error:
        message, status = str(error), os.EX_TEMPFAIL
    except ConfigError as error:
        message, status = str(error), BAD_USAGE
    except NotStoredError as error:
        message, status = str(error), os.EX_IOERR
    except SignalException as error:
        message, status = str(error), 128 + error.sigval
    except (click.Abort, KeyboardInterrupt):
        sys.exit(128 + signal.SIGINT)
    message = re.sub(r"(\d{40})\d+", r"\1...", message)  # click repeats a value, however long
    console = Console()  # which gives up on a stalled terminal
    console.stderr.announce(f"{name}: {message}\n".encode(errors="backslashreplace"))
    console.close(FLUSH_TIMEOUT_S)
    sys.exit(status)


def skip_teardown(status: int) -> None:
    """Has the process end right after its exit handlers, since freeing every module would take 9 ms."""
    atexit.register(id, _AfterExitHandlers(status))


class _AfterExitHandlers:
    """Ends the process when it is freed, which Python does to the exit handlers' arguments once all have run."""

    def __init__(self, status: int) -> None:
        self._status = status

    def __del__(self) -> None:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with contextlib.suppress(OSError, ValueError):  # Nobody is left to read it.
                stream.flush()
        os._exit(self._status)


def _explain(error: click.UsageError, name: str) -> str:
    text, context = error.format_message(), error.ctx
    if not text.endswith((".", "?", "?)")):
        text += "."
    param = error.param if isinstance(error, click.BadParameter) else None
    if context and param and context.get_parameter_source(param.name or "") is ParameterSource.ENVIRONMENT:
        text += f" It comes from {param.envvar}."
    if context and isinstance(context.command, click.Group) and isinstance(error, click.NoSuchOption):
        text += " A command's flags go after its name."
    return f"{text} See {context.command_path if context else name} --help."
