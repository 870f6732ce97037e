"""What a node does outside a round: it finds the job's run, gets ready and waits."""
