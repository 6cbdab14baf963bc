"""`specfleet cluster kubernetes`: a fleet as manifests for KubeRay. `docs/kubernetes.md` describes them."""
