"""The preflight's checks. Each is a function from a `Setup` to what it finds."""
