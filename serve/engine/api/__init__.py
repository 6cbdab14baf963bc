"""In the replica's process: vLLM's OpenAI application, and what a request passes on its way to the engine."""
