"""The endpoint: it checks the key, routes by model name and relays frames."""

API_KEY_VARIABLE = "SPECFLEET_API_KEY"
