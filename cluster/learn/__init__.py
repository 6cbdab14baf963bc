"""A round of learning, which a replica starts in a process of its own."""
