"""How the embedded coordinator moves to another node. Only jobs of several nodes without etcd load this."""
