"""What the node has to offer: CPUs, GPUs, NUMA nodes and cgroups, and whether they are in order."""
