"""From a `vllm serve` command line to a fleet file."""
