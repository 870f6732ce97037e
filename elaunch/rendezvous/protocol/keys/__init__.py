"""The coordinator's keys as one node reads and writes them."""
