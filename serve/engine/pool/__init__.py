"""A pool's vLLM engine: the drafter, beside a stub in place of the target."""
