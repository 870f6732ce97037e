"""Text on its way to people, for every layer."""

import re

__all__: list[str] = []

# Not compiled here, since a job that goes well may never need them.
_DROPPED = r"\x1b\[[0-9;?]*[A-Za-z]|(?<!\r)\r+(?=\n)"
_ESCAPED = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    """Returns a job's text in a form that can neither steer a terminal nor reorder what stands beside it.

    Colour and cursor codes go. Other controls, and bytes that were not UTF-8, are shown as escapes.
    """
    return re.sub(_ESCAPED, lambda control: ascii(control[0])[1:-1], re.sub(_DROPPED, "", text))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def duration(time_s: float) -> str:
    if time_s < 0.9995:
        return f"{time_s * 1000:.0f} ms"
    if time_s < 59.95:
        return f"{time_s:.1f} s"
    if round(time_s) < 3600:
        text = "{} min {} s".format(*divmod(round(time_s), 60))
    else:
        hours, minutes = divmod(round(time_s / 60), 60)
        text = f"{hours} h {minutes} min" if hours < 24 else "{} d {} h".format(*divmod(hours, 24))
    return re.sub(r" 0 \w+$", "", text)
