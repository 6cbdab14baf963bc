"""`specfleet serve`: a fleet on a Ray cluster of this one host."""
