"""Checkpoints: finding them, and what their configs say of their kind and size."""
