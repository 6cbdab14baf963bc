"""A drafter on devices of its own, which serves any number of targets. See `docs/pool.md`."""
