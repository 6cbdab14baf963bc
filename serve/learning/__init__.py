"""Tuning a drafter on its own traffic: the sample of text, the history of rounds, and a replica's part."""
