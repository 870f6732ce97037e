"""Who the workers are."""

import numbers
import re
from dataclasses import dataclass

from elaunch.rpc.errors import RpcConfigError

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
    """The workers of one `init_rpc`, by rank."""

    def __init__(self, names: list[str]) -> None:
        self.infos = [WorkerInfo(name, rank) for rank, name in enumerate(names)]
        self._ranks: dict[object, int] = {}
        for info in self.infos:
            if (first := self._ranks.setdefault(info.name, info.id)) != info.id:
                raise RpcConfigError(
                    f"Worker name {info.name} is not unique: ranks {first} and {info.id} both use it. "
                    "Put the rank in the name."
                )
            self._ranks[info] = self._ranks[info.id] = info.id

    def rank_of(self, to: Destination) -> int:
        if type(to) is not str and not isinstance(to, str | WorkerInfo | numbers.Integral):
            raise RpcConfigError(f"A destination is a name, a rank or a WorkerInfo, not {to!r}.")
        try:
            return self._ranks[to]
        except KeyError:
            known = ", ".join(info.name for info in self.infos[:8]) + (", ..." if len(self.infos) > 8 else "")
            raise RpcConfigError(f"Unknown destination worker {to!r}. The workers are {known}.") from None
