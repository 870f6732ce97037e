"""What a benchmark reports. Each `bench_*.py` module has `run()`, which yields rows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One figure, beside the peer's from the same run."""

    work: str
    unit: str
    ours: float
    peer: float | None = None
    peer_name: str = ""
    higher_is_better: bool = False
    min_ratio: float | None = None  # target: at least this many times better than the peer
    limit: float | None = None  # target: our own figure is no worse than this
    note: str = ""

    @property
    def ratio(self):
        if not self.peer or not self.ours:
            return None
        return self.ours / self.peer if self.higher_is_better else self.peer / self.ours

    @property
    def met(self):
        """Whether the target is met; None without a target."""
        if self.min_ratio is not None:
            return self.ratio is not None and self.ratio >= self.min_ratio
        if self.limit is not None:
            return self.ours >= self.limit if self.higher_is_better else self.ours <= self.limit
        return None
