"""The `elaunchctl` command."""
