"""Starts processes, signals them, and makes sure that none outlives its round or its agent."""
