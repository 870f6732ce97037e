"""Defines what an agent and its holder's process say to each other, besides the rules' instructions and notices."""

from elaunch.agent.checkpoints.rules.commands import Buffer
from elaunch.agent.checkpoints.rules.messages import HolderNode, Instruction, Message, Notice, Settings

SERVICE = "holder"
AGENT_FD, WORKERS_FD, PEERS_FD, JOURNAL_FD = 3, 4, 5, 6


class Setup(Message, frozen=True):
    settings: Settings
    secret: bytes | None
    buffers: list[tuple[Buffer, str]]  # those of earlier holders, each with a path to the agent's descriptor


class Ping(Message, frozen=True):
    pass


class Others(Message, frozen=True):
    """Answers `WantOthers` with the agents of the job's other nodes."""

    agents: list[HolderNode]


class Done(Message, frozen=True):
    number: int
    error: str = ""


class WantOthers(Message, frozen=True):
    pass


class BufferMade(Message, frozen=True):
    """Has the agent open the buffer too, so that it outlives this holder."""

    buffer: Buffer
    fd: int


class BufferTaken(Message, frozen=True):
    """Answers `BufferMade`. Nothing is saved in the buffer before that, or if the agent could not open it."""

    buffer: Buffer
    is_held: bool


class BufferFreed(Message, frozen=True):
    buffer: Buffer


ToHolder = Instruction | Ping | Others | BufferTaken
FromHolder = Notice | Done | WantOthers | BufferMade | BufferFreed
