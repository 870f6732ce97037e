"""How the commands end: one message, no traceback, and a status that says what kind of end it was."""

import os
import signal
import sys
from typing import NoReturn

import click

from elaunch.agent import SignalException
from elaunch.agent.local import FLUSH_TIMEOUT_S
from elaunch.agent.output import Console
from elaunch.errors import ConfigError
from elaunch.rendezvous import RendezvousError

BAD_USAGE = 2


def run_command(command: click.Command, name: str) -> NoReturn:
    """The command returns its exit status, or nothing for 0."""
    try:
        sys.exit(command.main(prog_name=name, standalone_mode=False))
    except click.UsageError as error:
        message, status = (
            f"{error.format_message().removesuffix('.')}. See {name} --help.".replace("?.", "?"),
            BAD_USAGE,
        )
    except ConfigError as error:
        message, status = str(error), BAD_USAGE
    except RendezvousError as error:
        message, status = str(error), os.EX_TEMPFAIL
    except SignalException as error:
        message, status = str(error), 128 + error.sigval
    except (click.Abort, KeyboardInterrupt):
        sys.exit(128 + signal.SIGINT)
    console = Console()  # which gives up on a stalled terminal
    console.say(message)
    console.close(FLUSH_TIMEOUT_S)
    sys.exit(status)
