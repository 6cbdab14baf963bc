"""vLLM without a server: validating options for `check`, and recording hidden states for `train`."""
