"""Functions of the job record that decide on restarts, sizes, ranks and standing by."""
