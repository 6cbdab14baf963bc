"""What `specfleet train` does around the stages: plan a run, resume it and report on it."""
