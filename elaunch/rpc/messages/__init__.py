"""Turns calls and results into packets, and carries those on the mesh."""
