"""What only a CPU engine needs."""
