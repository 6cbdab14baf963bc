"""`specfleet bench`: measuring an endpoint, alone or against plain vLLM."""
