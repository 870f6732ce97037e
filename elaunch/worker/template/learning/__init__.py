"""What a worker records about its imports, its set-up and its end."""
