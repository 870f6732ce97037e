"""Forks a worker, hands it to the agent, and makes it behave as a fresh process would."""
