"""Finds the files that code has used, and tells whether they have changed since."""
