"""The commands' plain lines. Text from a job never steers the terminal."""

import click

from elaunch.text import printable

INCOMPLETE = 1  # the exit status when the job or one of its nodes gave no answer

_MAX_PROBLEMS_SHOWN = 3


def say(text: str) -> None:
    click.echo(printable(text))


def note(text: str) -> None:
    click.echo(f"elaunchctl: {printable(text)}", err=True)


def abridged(problems: list[str]) -> list[str]:
    """Shortens a list that has one problem for each node."""
    more = len(problems) - _MAX_PROBLEMS_SHOWN
    return [*problems[:_MAX_PROBLEMS_SHOWN], f"and {more} more nodes"] if more > 0 else problems
