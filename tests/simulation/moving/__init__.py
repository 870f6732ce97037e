"""Jobs whose embedded coordinator moves, on a network that splits."""
