"""Finds a module that keeps the time, a random value or the environment, which would have differed in each worker."""

from __future__ import annotations

import os
import time

from ..hints import Any
from ..interception import Patches
from ..process import randomness, shared_state, surroundings

# The first only tags its requests to the hub. The second names attributes, and the third dates generated code.
_HARMLESS = ("transformers.utils.hub", "torch.distributed._composable.contract", "numpy.f2py.rules")
# Every template has this variable, so a copy of the environment has it too. The copy would lack RANK and the like.
_IN_EVERY_COPY = "TORCHELASTIC_SIGNALS_TO_HANDLE"
_GENERATORS = ("random", "numpy")
_TIMES_IN_TEXT = (
    "%Y%m%d%H",
    "%Y%m%d_%H",
    "%Y%m%d-%H",
    "%Y-%m-%d_%H",
    "%Y-%m-%d-%H",
    "%Y-%m-%dT%H",
    "%Y-%m-%d %H",
)
_TELLING_BYTES = 4  # of a random value, by which it is recognised
_MAX_TEXT_LENGTH = 1000


class _Import:
    def __init__(self) -> None:
        self.time, self.monotonic = time.time(), time.monotonic()
        self.entropy: list[bytes] = []
        self.copied: list[str] = []
        self.has_drawn = False


class KeptValues:
    """Looks for a time or a random value in a module's globals, and not in the objects that they hold."""

    def __init__(self) -> None:
        self._stack: list[_Import] = []
        self._positions: list[object] = []

    def install(self, patches: Patches) -> None:
        patches.wrap(os, "urandom", self._urandom)

    def begin_module(self) -> None:
        self._note_draws()
        self._stack.append(_Import())

    def end_module(self, name: str, module: object) -> str:
        """Returns the end of the sentence "the module …" if it has kept such a value, or nothing."""
        self._note_draws()
        done = self._stack.pop()
        if name in _HARMLESS or not issubclass(type(module), type(os)):
            return ""
        if surroundings.is_any_kept(done.copied):
            return "keeps a copy of the environment"
        values = [v for k, v in shared_state.globals_of(module).items() if not str(k).startswith("__")]
        numbers = [value for value in values if type(value) in (int, float)]
        texts = [text for text in map(_as_text, values) if text]
        if _has_the_time(done, numbers, texts):
            return "keeps the time"
        tokens = [data[:_TELLING_BYTES].hex() for data in done.entropy if len(data) >= _TELLING_BYTES]
        has_entropy = any(token in text for token in tokens for text in texts) or any(
            int.from_bytes(data, order) in numbers for data in done.entropy for order in ("big", "little")
        )
        has_a_draw = done.has_drawn and any(number != os.getpid() for number in numbers)
        return "keeps a random value" if has_entropy or has_a_draw else ""

    def _note_draws(self) -> None:
        before, self._positions = self._positions, list(map(randomness.position_of, _GENERATORS))
        if self._stack and any(old is not None and old != new for old, new in zip(before, self._positions)):
            self._stack[-1].has_drawn = True

    def note_variable(self, key: object, value: Any) -> None:
        if self._stack and key == _IN_EVERY_COPY and value:
            self._stack[-1].copied.append(value)

    def _urandom(self, call: Any, size: int) -> Any:
        data = call(size)
        if self._stack:
            self._stack[-1].entropy.append(data)
        return data


def _as_text(value: Any) -> str:
    kind = type(value)
    if kind in (str, bytes):
        return (value if kind is str else value.hex())[:_MAX_TEXT_LENGTH]  # type: ignore[no-any-return]
    home = vars(type)["__module__"].__get__(kind) if type(kind) is type else ""
    return str(value) if home in ("datetime", "uuid", "pathlib", "pathlib._local") else ""


def _has_the_time(done: _Import, numbers: list[float], texts: list[str]) -> bool:
    now, monotonic = time.time(), time.monotonic()
    for number in numbers:
        if any((done.time - 1) * unit <= number <= now * unit for unit in (1, 1e3, 1e9)):
            return True
        if (type(number) is float and done.monotonic <= number <= monotonic) or (
            done.monotonic * 1e9 <= number <= monotonic * 1e9
        ):
            return True
    moments = [convert(moment) for convert in (time.localtime, time.gmtime) for moment in (done.time, now)]
    years = {str(moment.tm_year) for moment in moments} | {str(int(now))[:6]}
    if not (dated := [text for text in texts if any(year in text for year in years)]):
        return False
    stamps = {time.strftime(form, moment) for form in _TIMES_IN_TEXT for moment in moments}
    stamps |= {str(int(moment))[:8] for moment in (done.time, now)}
    return any(stamp in text for stamp in stamps for text in dated)
