"""Errors that every layer shares."""

__all__ = ["ConfigError"]


class ConfigError(ValueError):
    """Bad input. The message names the cause and the remedy; commands print it alone and exit with 2."""
