"""The interface of a rendezvous back end, with torch elastic's names."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from elaunch.errors import ConfigError
from elaunch.parsing import parse_truth


class RendezvousError(Exception):
    """The job could not form, or lost its coordinator."""


class RendezvousClosedError(RendezvousError):
    """The job has ended."""


class RendezvousTimeoutError(RendezvousError):
    """Too few nodes joined in time."""


class RendezvousConnectionError(RendezvousError):
    """The coordinator could not be reached in time."""


class RendezvousStateError(RendezvousError):
    """The job's records are gone or damaged."""


class RendezvousGracefulExitError(RendezvousError):
    """Raised by a back end to let a node that is not needed exit with 0."""


@dataclass
class RendezvousStoreInfo:
    master_addr: str
    master_port: int


@dataclass
class RendezvousInfo:
    """One round: a store that its nodes share (`set` and a blocking `get` suffice), and this node's place."""

    store: Any
    rank: int
    world_size: int
    bootstrap_store_info: RendezvousStoreInfo


class RendezvousParameters:
    """What a back end is made from. Further keywords are the pairs of --rdzv-conf."""

    def __init__(
        self,
        backend: str,
        endpoint: str,
        run_id: str,
        min_nodes: int,
        max_nodes: int,
        local_addr: str | None = None,
        **kwargs: Any,
    ) -> None:
        if not 1 <= min_nodes <= max_nodes:
            raise ConfigError(
                f"{min_nodes}:{max_nodes} is no range of nodes. Give MIN:MAX with 1 <= MIN <= MAX."
            )
        self.backend = backend
        self.endpoint = endpoint
        self.run_id = run_id
        self.min_nodes = min_nodes
        self.max_nodes = max_nodes
        self.local_addr = local_addr
        self.config = kwargs

    def get(self, key: str, default: Any = None) -> Any:
        return self.config.get(key, default)

    def get_as_bool(self, key: str, default: bool | None = None) -> bool | None:
        value = self.get(key, default)
        return None if value is None else parse_truth(value, f"{key} in --rdzv-conf")

    def get_as_int(self, key: str, default: int | None = None) -> int | None:
        value = self.get(key, default)
        try:
            return None if value is None else int(value)
        except (TypeError, ValueError):
            raise ConfigError(f"{key} in --rdzv-conf is {value!r}. Give a whole number.") from None


class RendezvousHandler(ABC):
    @abstractmethod
    def get_backend(self) -> str: ...

    @abstractmethod
    def get_run_id(self) -> str: ...

    @abstractmethod
    def next_rendezvous(self) -> RendezvousInfo:
        """Leaves the current round, if any, and blocks until this node is in the next."""

    @abstractmethod
    def num_nodes_waiting(self) -> int:
        """Returns a number above 0 when the nodes should call `next_rendezvous` again."""

    @abstractmethod
    def is_closed(self) -> bool: ...

    @abstractmethod
    def set_closed(self) -> None:
        """Ends the job for every node."""

    @abstractmethod
    def shutdown(self) -> bool:
        """Frees what this node holds. The agent calls it exactly once."""

    @property
    def use_agent_store(self) -> bool:
        return False
