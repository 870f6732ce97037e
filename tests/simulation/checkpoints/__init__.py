"""The checkpoint rules, run together with the rendezvous through faults of nodes, holders and storage."""
