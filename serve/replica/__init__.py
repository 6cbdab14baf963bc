"""A target replica: the Serve deployment around one vLLM engine."""
