"""Operating a cluster: the `specfleet` command."""
