"""Finds hangs and stragglers, and takes the stacks that explain them."""
