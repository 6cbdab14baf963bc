"""`specfleet simulate` and `specfleet plan`: their input files, the comparison with Ray, and their output."""
