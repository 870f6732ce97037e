"""The rules of preflight, which run inside the rendezvous protocol as its gate. They do no I/O."""
