"""A simulated fleet under the real decision functions. Nothing that it gives is a measurement."""
