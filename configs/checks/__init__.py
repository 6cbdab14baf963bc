"""The preflight's checks. Each is a pure function from a `Setup` to what it finds."""
