"""vLLM without a server: judging options for `check`, and recording hidden states for `train`."""
