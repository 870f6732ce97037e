"""Runs the real rendezvous and agent rules in virtual time. docs/protocol.md describes it."""
