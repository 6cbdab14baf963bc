"""The encrypted TCP connection between a target's engine and a pool replica. See `docs/pool.md`."""
