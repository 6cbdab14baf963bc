"""What the gateway, the replicas and their engines send each other. It imports neither Ray nor vLLM."""
