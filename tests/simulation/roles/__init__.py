"""Runs the rules of roles through seeded faults."""
