# The fleet of mixed.yaml: two replicas of a target on MI355X, drafted by a pool on MI300X.
extends: qwen3-32b-pool
models:
  - name: qwen3-32b
    autoscale: {min_replicas: 2, max_replicas: 8}
    speculation:
      pool: {accelerator: MI300X}
