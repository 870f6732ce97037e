"""What a feature declares in its `__init__.py`, beside the `Options` that hold its flags.

Every launch and every `elaunchctl` imports the declarations. So one imports neither click nor its feature's working
code, which its functions load when a job needs it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from elaunch.agent.host import Host
from elaunch.agent.observer import Observer
from elaunch.agent.service import LocalNode
from elaunch.agent.status import NoticeKind, Status
from elaunch.rendezvous.protocol.gate import Gate
from elaunch.rendezvous.protocol.records import Job
from elaunch.rendezvous.protocol.settings import Settings

Parts = Iterable[type[Observer]]


class Action(NamedTuple):
    """A verb of elaunchctl that one of the round's nodes carries out: see `Service.offer_action`."""

    name: str
    help: str
    waiting: str  # It is printed if the action takes long.


class SharedFolder(NamedTuple):
    """An option that names a folder for all nodes, in which a job that was given no secret keeps one."""

    option: str
    # Takes the option's value, and returns where the secret goes, if anywhere. It may block.
    for_secret: Callable[[str | None], str | None]


class Feature(NamedTuple):
    # Yields the observers and services that this job needs. It runs before the node joins, and so may import.
    parts: Callable[[LocalNode], Parts]
    # Returns the check that nodes must pass before a round, if this job has one. A job has one at most.
    gate: Callable[[Host, Settings], Gate | None] = lambda host, settings: None
    # Takes the values of all flags, and yields the names of those that have no effect, each with the reason.
    unused_flags: Callable[[Mapping[str, Any]], Iterable[tuple[str, str]]] = lambda flags: ()
    # The environment variables that it reads, which --hosts passes on.
    variables: Sequence[str] = ()
    # When the launcher exits with these, for --help.
    exit_statuses: Mapping[int, str] = {}
    shared_folder: SharedFolder | None = None
    actions: Sequence[Action] = ()
    # The verbs of elaunchctl that need no running job, each as "module:name" of a click command.
    commands: Sequence[str] = ()
    # What its services give to `LocalNode.show`, by the field of the status and of the event log that holds it.
    statuses: Mapping[str, type[Status]] = {}
    # Fields of the status that list the nodes that failed a check, each with at least its id and a summary.
    failed_nodes: Mapping[str, Callable[[Job], list[dict[str, Any]]]] = {}
    # What its services give to `LocalNode.publish`, by name.
    notices: Mapping[str, NoticeKind] = {}
