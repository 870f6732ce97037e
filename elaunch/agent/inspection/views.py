"""What one agent tells another, or elaunchctl, about its workers."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from elaunch import codec


class Frame(Struct, frozen=True, array_like=True):
    file: str
    line: int
    function: str
    source: str = ""


class RankView(Struct, omit_defaults=True, array_like=True):
    rank: int
    local_rank: int = 0
    host: str = ""
    node: str = ""
    pid: int = 0
    exitcode: int | None = None
    stopped: bool = False
    quiet_s: float = 0.0
    step: int | None = None
    section: str = ""
    section_timeout_s: float = 0.0
    section_left_s: float | None = None  # None: in no section with a limit
    threads: list[list[Frame]] = []  # the main thread first; in each, the innermost frame first
    moving_frames: int = 0  # so many of the main thread's innermost frames changed between samples
    no_stack: str = ""  # why there are no threads
    # By pid, the children at work while the rank waits. The stack is empty if one cannot answer.
    children: dict[int, list[Frame]] = {}
    uses_gpu: bool = False  # It is only looked up together with the stacks.


class NodeView(Struct):
    state: Literal["running", "finished", "between"]  # finished: every worker has exited with 0
    hang_timeout_s: float | None = None
    ranks: list[RankView] = []


class PackedViews(Struct):
    """The views of many ranks, with each distinct stack once. Most ranks of a job share theirs."""

    stacks: list[list[list[Frame]]]
    ranks: list[tuple[RankView, int]]  # without its threads, and their place in `stacks`

    @classmethod
    def of(cls, views: Iterable[RankView]) -> "PackedViews":
        packed, places = cls([], []), dict[bytes, int]()
        for view in views:
            place = places.setdefault(codec.encode(view.threads), len(places))
            if place == len(packed.stacks):
                packed.stacks.append(view.threads)
            packed.ranks.append((replace(view, threads=[]), place))
        return packed

    def unpack(self) -> list[RankView]:
        return [replace(view, threads=self.stacks[place]) for view, place in self.ranks]
