"""Samples workers from outside, through /proc. A worker gets no signal, runs no code and is never paused."""
