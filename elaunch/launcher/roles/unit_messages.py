"""What the job's agent and a unit's agent tell each other, as pickles on a socket that only they hold."""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from elaunch import codec
from elaunch.agent.amendments import Words
from elaunch.agent.host import Unit
from elaunch.agent.processes.program import PickledCall
from elaunch.launcher.config import LaunchConfig
from elaunch.launcher.roles.folders import Folders

CHANNEL_FD, ORDER_FD = 3, 4


class UnitOrder(NamedTuple):
    seat: str
    unit: Unit
    config: LaunchConfig
    entrypoint: PickledCall | str
    args: Sequence[str]
    changed_args: Words  # by operators, for the unit's earlier agents
    folders: Folders
    variables: dict[str, str]
    first_round: int
    restarts_spent: int
    serves_metrics: bool
    relays_metrics: bool  # to the handlers of the program that called elastic_launch()


class Go(NamedTuple):
    """The board knows of this round, so its workers may start, with these variables."""

    round: int
    variables: dict[str, str]


class EndRound(NamedTuple):
    round: int


class Scrape(NamedTuple):
    """Asks for the unit's series, and is the reply."""

    families: Sequence[Any] = ()


class Message(NamedTuple):
    text: str


class Item(NamedTuple):
    """A metric or an event."""

    item: Any


class Returned(NamedTuple):
    rank: int
    value: bytes | None


def frame(message: object) -> bytes:
    body = pickle.dumps(message)
    return codec.HEADER.pack(len(body)) + body


def take_messages(unread: bytearray) -> list[Any]:
    return [pickle.loads(body) for body in codec.take_bodies(unread, 2**32)]
