"""The connection between a target's engine and a pool replica. No draft passes through Ray."""
