"""How a group's transfers and collectives fail."""


class GroupError(RuntimeError):
    """A transfer or a collective has failed. `rank` is the rank to blame, where there is one."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class Cancelled(GroupError):
    """The group was aborted or closed, here or on a peer."""


class Unavailable(GroupError):
    """A peer is dead, frozen or out of reach, or has left."""


class FailedPrecondition(GroupError):
    """A peer has restarted since this rank first saw it."""


class Mismatch(GroupError):
    """Ranks disagree on a size, shape, dtype or operation. Nothing was written, and the group still works."""


class DeadlineExceeded(GroupError, TimeoutError):
    """The time-out passed."""
