"""The list of all our patches of vLLM, the function that installs one, and the API server's patches."""
