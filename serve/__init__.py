"""Answering requests: the gateway and the target replicas."""
