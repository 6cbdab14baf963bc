"""Ray Serve's autoscaler, driven by `autoscale.replicas`."""
