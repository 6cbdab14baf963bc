"""Decisions, with no I/O."""
