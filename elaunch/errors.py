"""Errors that every layer shares."""

__all__ = ["ConfigError"]


class ConfigError(ValueError):
    """Bad input. The message names the cause and the remedy; commands print it alone and exit with 2."""


class NodeError(ConfigError):
    """This node cannot take part, though another with the same settings could. Commands exit with 75."""
