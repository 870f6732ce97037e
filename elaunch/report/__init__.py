"""Turns a job's event logs into an account of its time: as text, as JSON or as a page."""
