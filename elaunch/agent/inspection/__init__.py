"""Looks at running workers: their progress and their stacks."""
