"""Noticing that a replica is lost, and keeping a request that kills replicas away from the others."""
