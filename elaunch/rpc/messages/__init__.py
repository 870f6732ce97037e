"""How calls and results become packets, and how packets travel on the mesh."""
