"""Autograd contexts, and the tensors that cross calls inside them. `autograd` runs the backward pass."""
