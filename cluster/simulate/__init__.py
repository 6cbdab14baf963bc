"""`specfleet simulate` and `specfleet plan`: their files, their rival and their output."""
