"""Drafts that are copied: from a request's own text, from its prediction, or from earlier answers."""
