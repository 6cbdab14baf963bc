"""`specfleet deploy`: bringing a running cluster to what a fleet file says."""
