"""Comparing a fleet with its rivals, in interleaved pairs of runs."""
