"""Calls between agents."""
