"""Names the workers, and finds the one that a call is meant for."""

import numbers
import re
from dataclasses import dataclass

from elaunch.rpc.errors import RpcConfigError, WorkerAbsent

_NAME = re.compile(r"[A-Za-z0-9_:-]+")
_NAME_LIMIT = 128


@dataclass(frozen=True, repr=False)
class WorkerInfo:
    name: str
    id: int

    def __post_init__(self) -> None:
        check_name(self.name)

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"


Destination = str | int | WorkerInfo


def check_name(name: str) -> None:
    if not isinstance(name, str):
        raise RpcConfigError(f"Worker name must be a string, not {type(name).__name__}.")
    if not 0 < len(name) < _NAME_LIMIT:
        raise RpcConfigError(f"Worker name must be non-empty and shorter than {_NAME_LIMIT} characters.")
    if not _NAME.fullmatch(name):
        raise RpcConfigError(f"Worker name must match {_NAME.pattern}, and {name!r} does not.")


class Directory:
    """The workers of one `init_rpc`, by their rank in the mesh. With a `world_size`, that is also their id."""

    def __init__(self, is_open: bool = False) -> None:
        self._is_open = is_open
        self.infos: dict[int, WorkerInfo] = {}  # those that have gone, too
        self._members: set[int] = set()
        self._ranks: dict[object, int] = {}

    def members(self) -> list[WorkerInfo]:
        # A worker that has restarted replaces its earlier self, even before that is found dead.
        ranks = [rank for rank in list(self._members) if self._ranks[self.infos[rank].name] == rank]
        return sorted((self.infos[rank] for rank in ranks), key=lambda info: info.id)

    def live_rank(self, name: str) -> int | None:
        rank = self._ranks.get(name)
        return rank if rank in self._members else None

    def publish(self, rank: int) -> None:
        """Lets the program call this worker."""
        info = self.infos[rank]
        self._ranks[info] = self._ranks[info.id] = self._ranks[info.name] = rank
        self._members.add(rank)

    def publish_all(self) -> None:
        for rank, info in self.infos.items():
            if (first := self._ranks.get(info.name)) is not None:
                raise RpcConfigError(
                    f"Worker name {info.name} is not unique: ranks {first} and {rank} both use it. "
                    "Put the rank in the name."
                )
            self.publish(rank)

    def withdraw(self, rank: int) -> None:
        """Removes a member. Its name stays known, so that a call to it can say what became of it."""
        self._members.discard(rank)

    def rank_of(self, to: Destination) -> int:
        if type(to) is not str and not isinstance(to, str | WorkerInfo | numbers.Integral):
            raise RpcConfigError(f"A destination is a name, a rank or a WorkerInfo, not {to!r}.")
        try:
            return self._ranks[to]
        except KeyError:
            members = self.members()
            known = ", ".join(info.name for info in members[:8]) + (", ..." if len(members) > 8 else "")
            kind = WorkerAbsent if self._is_open else RpcConfigError
            raise kind(f"Unknown destination worker {to!r}. The workers are {known}.") from None
