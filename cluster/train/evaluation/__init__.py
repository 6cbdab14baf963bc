"""`specfleet evaluate`: comparing drafters on held-out prompts."""
