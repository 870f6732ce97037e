"""The rendezvous rules. They do no I/O: events and the time go in, commands come out."""
