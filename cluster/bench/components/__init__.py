"""Benchmarks that each measure one mechanism, such as the gateway or prefix routing."""
