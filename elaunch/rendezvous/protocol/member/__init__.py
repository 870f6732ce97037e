"""What a node does while it is in a round: it makes promises, fences its workers and watches its neighbours."""
