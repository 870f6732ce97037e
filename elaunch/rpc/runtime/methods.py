"""These functions run on the owner when a method is called through an RRef."""

from typing import Any, NamedTuple

from elaunch.rpc.functions import ASYNC_MARK


class Deferred(NamedTuple):
    """What `call_method` returns for a method that is marked with `async_execution`."""

    function: object
    future: object


def lacks_method(rref: Any, name: str) -> str | None:
    """Returns the text of the AttributeError, if there is one. A failed creation is left for the call to report."""
    try:
        value = rref.local_value()
    except Exception:
        return None
    try:
        getattr(value, name)
    except AttributeError as error:
        return str(error)
    return None


def call_method(rref: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    method = getattr(rref.local_value(), name)
    result = method(*args, **kwargs)
    return Deferred(method, result) if hasattr(method, ASYNC_MARK) else result
