"""Imports modules into a template, records what they do, and keeps the unsafe ones out."""
