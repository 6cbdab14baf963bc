"""Bounds what a client's grammar, regex or JSON schema costs to compile (`sandbox`) and follow (`guard`)."""
