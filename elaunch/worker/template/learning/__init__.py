"""Runs in each worker, to record its imports and its set-up, and to shorten its end."""
