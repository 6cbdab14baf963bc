"""Where drafts come from. `base.py` says what a source has to do."""
