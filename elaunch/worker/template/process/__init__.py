"""Reads and restores the parts of a process's state that an import can see or change."""
