"""Reading the small text files that users name."""

import os

from elaunch.errors import ConfigError

__all__: list[str] = []


def read_text(path: str, what: str, max_characters: int) -> str:
    """Returns the file's text, or raises `ConfigError`. `what` names the file in messages, as in "token file"."""
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            text = file.read(max_characters + 1)
    except (OSError, UnicodeError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(
            f"cannot read the {what} {path} ({why}). Give a readable UTF-8 text file."
        ) from None
    if len(text) > max_characters:
        raise ConfigError(f"the {what} {path} is too long. Keep it to {max_characters} characters.")
    return text
