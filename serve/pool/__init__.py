"""Drafters on devices of their own, and the link that targets reach them by. See `docs/pool.md`."""
