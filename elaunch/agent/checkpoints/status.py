"""How far back a fault would set the job."""

from collections.abc import Iterator

from elaunch.agent.status import Gauge, Status


class CheckpointStatus(Status, frozen=True):
    safe_step: int | None = None  # of the newest that has all its copies, or is in storage
    copies: int = 0  # of that one, in memory
    stored_step: int | None = None  # of the newest in `folder`
    folder: str | None = None

    def describe(self, job_is_over: bool = False) -> str:
        stored = f"step {self.stored_step} is in {self.folder}" if self.stored_step is not None else ""
        if self.safe_step is None or not self.copies:
            return stored or "none is safe yet"
        if job_is_over:
            if self.stored_step == self.safe_step:
                return stored
            return "; ".join(filter(None, (stored, f"step {self.safe_step} was only in memory")))
        copies = "1 copy" if self.copies == 1 else f"{self.copies} copies"
        in_memory = f"step {self.safe_step} is in memory ({copies})"
        if self.stored_step == self.safe_step:
            return f"{in_memory} and in {self.folder}"
        return "; ".join(filter(None, (in_memory, stored)))

    def training(self) -> str | None:
        return self.folder

    def gauges(self) -> Iterator[Gauge]:
        steps = {"memory": self.safe_step if self.copies else None, "storage": self.stored_step}
        known = {place: step for place, step in steps.items() if step is not None}
        yield Gauge("checkpoint_step", "The newest safe checkpoint there.", known, "place")
        yield Gauge("checkpoint_copies", "Copies in memory of the newest safe checkpoint.", self.copies)
