"""`specfleet dashboards`: what Prometheus and Grafana need to watch a fleet."""
