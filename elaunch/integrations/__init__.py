"""Callbacks that checkpoint a framework's training loop. Each module imports its framework."""
