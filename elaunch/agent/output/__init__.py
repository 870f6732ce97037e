"""Carries the workers' output to the console and to log files without ever blocking the agent."""

from elaunch.agent.output.console import Console
from elaunch.agent.output.job import JobOutput, RoundOutput
from elaunch.agent.output.specs import DefaultLogsSpecs, Std

__all__ = ["Console", "DefaultLogsSpecs", "JobOutput", "RoundOutput", "Std"]
