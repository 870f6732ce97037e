"""Decides what spans the roles of a job. Like the rendezvous protocol, it does no I/O.

Every node holds the same `Board`, and changes it by the same operations in the same order (`replication`). `decisions`
and `placement` say what an operation does, and `seats` says what the board asks of one node.
"""
