"""The commands, `LaunchConfig` and `elastic_launch()`."""
