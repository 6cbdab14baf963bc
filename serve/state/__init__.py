"""What outlives a replica: pinned Ks, keys, crashes, learned costs and each model's settings."""
