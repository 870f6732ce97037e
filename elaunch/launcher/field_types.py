"""Holds a dataclass's values to its annotations, so that a wrong type is named where it was given."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from elaunch.errors import ConfigError
from elaunch.parsing import quoted

# For each annotation, what may stand for it and what to call that. Other classes check themselves.
_KINDS: dict[Any, tuple[Any, str]] = {
    NoneType: (NoneType, "None"),
    str: (str, "a string"),
    int: (int, "a whole number"),
    float: (int | float, "a number"),
    bool: (int, "True or False"),
    dict: (Mapping, "a dict"),
    Sequence: (Collection, "a list"),
}


def check_field_types(instance: Any) -> None:
    for field in fields(instance):
        value = getattr(instance, field.name)
        choices = get_args(field.type) if isinstance(field.type, UnionType) else (field.type,)
        if any(_fits(value, choice) for choice in choices):
            continue
        wanted = " or ".join(map(_describe, choices))
        if any(_fits([value], choice) for choice in choices):
            wanted = f"a list, such as [{quoted(value)}]"
        raise ConfigError(f"{field.name} is {quoted(value)}. Give {wanted}.")


def _fits(value: Any, annotation: Any) -> bool:
    kind = get_origin(annotation) or annotation
    if kind not in _KINDS:
        return True
    if not isinstance(value, _KINDS[kind][0]) or (kind is Sequence and isinstance(value, str | bytes)):
        return False
    return all(_fits(item, inner) for inner in get_args(annotation)[:1] for item in value)


def _describe(annotation: Any) -> str:
    kind = get_origin(annotation) or annotation
    part = "key" if kind is dict else "item"
    return _KINDS[kind][1] + "".join(
        f" (each {part} {_describe(inner)})" for inner in get_args(annotation)[:1]
    )
