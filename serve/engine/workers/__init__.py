"""In each rank's process: carries out the scheduler's instructions on vLLM's model runner."""
