"""Reading text, YAML and CSV files, with the line number of each mistake."""
