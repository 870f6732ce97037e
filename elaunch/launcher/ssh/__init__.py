"""`--hosts` and `--hostfile`: an agent on each host, started through the user's own ssh."""
