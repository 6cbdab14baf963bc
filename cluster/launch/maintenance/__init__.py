"""The commands for the hosts of a running cluster: `specfleet cluster verify` and `drain`."""
