"""One worker's RPC agent: how it starts, makes and serves calls, and meets the other workers."""
