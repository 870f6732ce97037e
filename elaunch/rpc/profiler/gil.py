"""Measures how long RPC's threads wait for the GIL."""

import select
import time


class GilMeter:
    def __init__(self) -> None:
        self._total_s = 0.0
        self._samples = 0

    def sample(self) -> None:
        started = time.perf_counter()
        select.select([], [], [], 0)  # lets go of the GIL, and has nothing else to wait for
        self._total_s += time.perf_counter() - started
        self._samples += 1

    @property
    def average_us(self) -> float:
        return self._total_s / max(self._samples, 1) * 1e6
