"""The gateway: it checks the API key, picks a replica of the model, and relays the response."""
