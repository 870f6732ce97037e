"""The state and the threads that all parts of an RPC agent share."""
