"""Checking a fleet file on its own hardware: same output, changing K, and speed."""
