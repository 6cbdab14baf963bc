"""What `specfleet bench` calls: it starts the servers, runs a benchmark and shows the results."""
