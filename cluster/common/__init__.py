"""What several commands need: the terminal, the client of a running fleet, and this host."""
