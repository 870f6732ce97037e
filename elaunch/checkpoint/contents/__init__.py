"""Reads what is inside a checkpoint's files, without torch and without running any pickle."""
