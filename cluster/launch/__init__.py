"""`specfleet cluster`: from a list of hosts to a Ray cluster, by way of `ray up`."""
