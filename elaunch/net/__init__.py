"""Calls between agents: one handshake, one way to ask many nodes, and one tree."""
