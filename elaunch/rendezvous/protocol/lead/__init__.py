"""How a node becomes the lead, and what it decides while it is."""
