"""Turns a job's event logs into an account of its time: as text, as JSON or as a page."""

from elaunch.report.accounting import read_history
from elaunch.report.page import page_of
from elaunch.report.text import json_of, text_of

__all__ = ["json_of", "page_of", "read_history", "text_of"]
