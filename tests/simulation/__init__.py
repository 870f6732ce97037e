"""Runs the real rendezvous and agent rules in virtual time. docs/internals/protocol.md describes it."""
