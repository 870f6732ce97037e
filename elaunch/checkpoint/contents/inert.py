"""Reads a pickle as data. Every class and function that it names is replaced by a stand-in, so nothing in it runs."""

import functools
import pickle
from typing import Any, Protocol


class Source(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def readline(self) -> bytes: ...


class Inert:
    """Stands for an object or a call: it has the name, the arguments and the state that the pickle gave it."""

    name = ""  # such as "torch._utils._rebuild_tensor_v2"
    arguments: tuple[Any, ...]
    items: dict[Any, Any]
    state: Any

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments, self.items, self.state = arguments, {}, None
        return self

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value


class _Dict(dict[Any, Any]):
    """Stands for an ordered dict, which may have attributes."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Source) -> None:
        super().__init__(file, encoding="latin1")
        self.references: list[Any] = []

    def find_class(self, module: str, name: str) -> Any:
        return _Dict if (module, name) == ("collections", "OrderedDict") else _stand_in(f"{module}.{name}")

    def persistent_load(self, reference: Any) -> Any:
        self.references.append(reference)
        return reference


def load(file: Source) -> tuple[Any, list[Any]]:
    """Return the file's next pickle, and the references in it to data outside. Raise `ValueError` if it is none."""
    unpickler = _Unpickler(file)
    try:
        return unpickler.load(), unpickler.references
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(f"a pickle cannot be read ({type(error).__name__})") from None


def is_call(value: Any, *names: str) -> bool:
    """Return whether the value stands for a class or a function with one of these names, in any module."""
    return isinstance(value, Inert) and value.name.rpartition(".")[2] in names


@functools.lru_cache(maxsize=1024)
def _stand_in(name: str) -> type[Inert]:
    return type("Inert", (Inert,), {"name": name})
