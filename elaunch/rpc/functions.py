"""Decorators for functions that are called through RPC."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

__all__ = ["async_execution"]

P = ParamSpec("P")
T = TypeVar("T")

ASYNC_MARK = "_wrapped_async_rpc_function"  # torch's decorator sets the same, so either one works


def async_execution(function: Callable[P, T]) -> Callable[P, T]:
    """Marks a function that returns a future, ours or torch's. The reply waits for it, with no thread held.

    Put it below `@staticmethod` or `@classmethod`.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    setattr(wrapper, ASYNC_MARK, function)
    return wrapper
