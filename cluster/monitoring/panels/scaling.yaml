title: Scaling
about: What the policies ask for, and what the cluster gives.
rows:
  - - title: Replicas
      about: Wanted by the policy, granted after a full cluster is shared by priority, and running.
      queries:
        "{{model}} running": max by (model) (specfleet_replicas{model=~"$model"})
        "{{model}} wanted": max by (model) (specfleet_replicas_wanted{model=~"$model"})
        "{{model}} granted": max by (model) (specfleet_replicas_granted{model=~"$model"})
      limits:
        "{{model}} minimum": max by (model) (specfleet_replicas_min{model=~"$model"})
        "{{model}} maximum": max by (model) (specfleet_replicas_max{model=~"$model"})
    - title: Load against capacity
      about: Requests that engines finish, and what the running replicas can carry within the latency targets.
      unit: reqps
      queries:
        "{{model}} finished": sum by (model) (rate(vllm:request_success_total{model=~"$model"}[$__rate_interval]))
      limits:
        "{{model}} capacity": |
          max by (model) (specfleet_replicas{model=~"$model"})
          * max by (model) (specfleet_replica_capacity_per_second{model=~"$model"})
  - - title: One replica's capacity
      about: The policy's estimate. It moves with acceptance and with K, which is on the right.
      unit: reqps
      queries:
        "{{model}} capacity": max by (model) (specfleet_replica_capacity_per_second{model=~"$model"})
      right:
        "{{model}} K": avg by (model) (specfleet_k{model=~"$model"})
    - title: Requests a replica
      about: Running and waiting. A wide gap between the busiest and the mean is a hot spot.
      queries:
        "{{model}} mean": |
          avg by (model) (vllm:num_requests_running{model=~"$model"} + vllm:num_requests_waiting{model=~"$model"})
        "{{model}} busiest": |
          max by (model) (vllm:num_requests_running{model=~"$model"} + vllm:num_requests_waiting{model=~"$model"})
  - - title: GPUs
      about: Those of running target replicas. Pools are left out.
      kind: stack
      queries:
        "{{model}}": |
          max by (model) (specfleet_replicas{model=~"$model"}) * max by (model) (specfleet_replica_gpus{model=~"$model"})
    - title: Replicas by node
      about: Target replicas that report from each node.
      kind: stack
      queries:
        "{{node}}": count by (node) (group by (node, replica) (vllm:num_requests_running{model=~"$model"}))
    - title: Pool load
      about: The share of its time that a pool replica spends on passes that a target waits for.
      unit: percentunit
      empty: No separate drafter
      queries:
        "{{model}} busy": |
          avg by (model) (rate(specfleet_pool_answering_seconds_total{model=~"$model"}[$__rate_interval]))
        "{{model}} KV in use": max by (model) (specfleet_pool_kv_use{model=~"$model"})
      right:
        "{{model}} pool replicas": count by (model) (specfleet_pool_targets{model=~"$model"})
