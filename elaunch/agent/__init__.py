"""The agent: it starts one node's workers, watches them, and restarts them together with the other nodes."""
