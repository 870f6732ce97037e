"""Builds HTML in which every plain string, as content or as an attribute, is escaped."""

from collections.abc import Iterable
from html import escape

from elaunch.text import printable


class Html(str):
    """Markup, which goes into a page as it is."""


def tag(name: str, *children: str | Iterable[str], **attributes: str | None) -> Html:
    """Builds an element. `name` may carry classes, as in "p.note". Attributes that are None are left out."""
    name, *classes = name.split(".")
    attributes["class"] = " ".join(classes) or None
    pairs = "".join(
        f' {key.replace("_", "-")}="{escape(printable(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    content = "".join(part if isinstance(part, Html) else escape(printable(part)) for part in parts)
    return Html(f"<{name}{pairs}>{content}</{name}>")
