"""Defines how agents and holders find each other's holders."""

PORT_VERB = "checkpoint-port"  # gives the holder's port, or 0. The request says whether to start a holder.

# A member's group rank, id, name, address, holder's port, first worker's rank and number of workers.
HolderAddress = tuple[int, str, str, str, int, int, int]
