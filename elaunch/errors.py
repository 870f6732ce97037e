"""Errors that every layer shares."""

__all__ = ["ConfigError", "NotStoredError"]


class ConfigError(ValueError):
    """The input is bad. The message names the cause and the remedy; commands print it alone and exit with 2."""


class NodeError(ConfigError):
    """This node cannot take part, though another with the same settings could. Commands exit with 75."""


class NotStoredError(RuntimeError):
    """The node has ended, and the last save is not in storage. The message says where it is; commands exit with 74."""
