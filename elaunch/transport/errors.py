"""How a link fails."""


class PeerLost(RuntimeError):
    """A peer died, froze or left. That is final for its incarnation."""

    def __init__(self, rank: int, reason: str, orderly: bool = False) -> None:
        super().__init__(rank, reason, orderly)
        self.rank = rank
        self.reason = reason
        self.orderly = orderly  # it closed its mesh, and all that it sent has arrived

    def __str__(self) -> str:
        return f"rank {self.rank} is gone: {self.reason}"


class MeshClosed(RuntimeError):
    """This process has closed its mesh."""

    def __init__(self, message: str = "the links are closed") -> None:
        super().__init__(message)


class ForkedError(RuntimeError):
    """A forked child tried to use its parent's links."""
