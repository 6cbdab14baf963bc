"""Training a drafter for a target, and finding the best of several."""
