"""The reply channel: who reads it, and the futures that wait on it."""
