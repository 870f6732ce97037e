"""How far back a fault would set the job."""

from msgspec import Struct


class CheckpointStatus(Struct, frozen=True):
    """The event log and `elaunchctl status --json` have these fields, so new ones need defaults."""

    safe_step: int | None = None  # of the newest that has all its copies, or is in storage
    copies: int = 0  # of that one, in memory
    stored_step: int | None = None  # of the newest in `folder`
    folder: str | None = None

    def describe(self, memory_is_gone: bool = False) -> str:
        stored = f"step {self.stored_step} is in {self.folder}" if self.stored_step is not None else ""
        if self.safe_step is None or not self.copies:
            return stored or "none is safe yet"
        if memory_is_gone:
            if self.stored_step == self.safe_step:
                return stored
            return "; ".join(filter(None, (stored, f"step {self.safe_step} was only in memory")))
        copies = "1 copy" if self.copies == 1 else f"{self.copies} copies"
        in_memory = f"step {self.safe_step} is in memory ({copies})"
        if self.stored_step == self.safe_step:
            return f"{in_memory} and in {self.folder}"
        return "; ".join(filter(None, (in_memory, stored)))
