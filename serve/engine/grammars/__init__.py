"""Bounds what a client's grammar, regex or JSON schema costs to compile (`trial`) and follow (`guard`)."""
