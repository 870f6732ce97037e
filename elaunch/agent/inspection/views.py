"""What one agent tells another, or elaunchctl, about its workers."""

from typing import Literal

from msgspec import Struct


class Frame(Struct, frozen=True, array_like=True):
    file: str
    line: int
    function: str
    source: str = ""


class RankView(Struct, omit_defaults=True):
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
    steps: list[tuple[int, float]] = []  # with their times, on the node's clock
    threads: list[list[Frame]] = []  # the main thread first; in each, the innermost frame first
    moving_frames: int = 0  # so many of the main thread's innermost frames changed between samples
    no_stack: str = ""  # why there are no threads
    children: dict[
        int, list[Frame]
    ] = {}  # by pid, those at work while the rank waits; empty if one cannot answer


class NodeView(Struct):
    state: Literal["running", "finished", "between"]  # finished: every worker has exited with 0
    hang_timeout_s: float | None = None
    clock: float = 0.0
    ranks: list[RankView] = []
