"""What to run: fleet files, recipes and their preflight."""
