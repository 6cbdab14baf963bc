"""Traffic traces in files, for `simulate`, `plan` and `bench`: rates over time, or single requests."""
