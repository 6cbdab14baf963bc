title: Speculation
about: What drafting gains, and how K follows the load.
rows:
  - - title: Replicas with K pinned
      about: By the fleet file or by `specfleet k`.
      kind: stat
      queries:
        "{{model}}": sum by (model) (specfleet_k_pinned{model=~"$model"})
    - title: Replicas with a useless drafter
      about: They accept nearly no draft, so adaptive K is 0.
      kind: stat
      queries:
        "{{model}}": sum by (model) (specfleet_drafter_useless{model=~"$model"})
    - title: Replicas without their drafter
      about: They came back without it after repeated crashes.
      kind: stat
      queries:
        "{{model}}": sum by (model) (specfleet_drafter_disabled{model=~"$model"})
  - - title: K against load
      about: The mean K, and on the right the requests that a replica runs. K should fall as they rise.
      queries:
        "{{model}} K": avg by (model) (specfleet_k{model=~"$model"})
      right:
        "{{model}} requests a replica": avg by (model) (vllm:num_requests_running{model=~"$model"})
    - title: Gain
      about: Throughput over that at K=0. Below 1, speculation loses. Until K=0 is timed, there is only a prediction.
      queries:
        "{{model}} mean": avg by (model) (specfleet_estimated_gain{model=~"$model"})
        "{{model}} worst replica": min by (model) (specfleet_estimated_gain{model=~"$model"})
        "{{model}} predicted": avg by (model) (specfleet_predicted_gain{model=~"$model"})
      limits:
        break-even: vector(1)
  - - title: Acceptance by position
      about: >-
        Accepted over verified draft tokens. While a position is not drafted, as at K=0, its line shows the mean
        since the replicas started, or 0 if it never was.
      unit: percentunit
      queries:
        "{{model}} position {{position}}": |
          sum by (model, position) (rate(specfleet_accepted_tokens_total{model=~"$model"}[$__rate_interval]))
          / (sum by (model, position) (rate(specfleet_drafted_tokens_total{model=~"$model"}[$__rate_interval])) > 0)
          or sum by (model, position) (specfleet_accepted_tokens_total{model=~"$model"})
          / clamp_min(sum by (model, position) (specfleet_drafted_tokens_total{model=~"$model"}), 1)
    - title: Steps a second, by K
      about: Probes included. Where drafts are cut by confidence, K is the step's longest.
      kind: stack
      queries:
        "{{model}} K={{k}}": sum by (model, k) (rate(specfleet_steps_total{model=~"$model"}[$__rate_interval]))
  - - title: Tokens gained in a step
      about: For each request, lately. It is 1 without speculation.
      queries:
        "{{model}}": avg by (model) (specfleet_accepted_length{model=~"$model"})
    - title: Steps a second, by launch
      about: On a GPU, a step in a full graph is the cheapest to launch. A step with a prefill is never in one.
      kind: stack
      queries:
        "{{model}} {{launch}}": sum by (model, launch) (rate(specfleet_launches_total{model=~"$model"}[$__rate_interval]))
    - title: Draft tokens a second
      about: From the drafter, and looked up in the request's own text.
      queries:
        "{{model}} drafted": sum by (model) (rate(specfleet_drafted_tokens_total{model=~"$model"}[$__rate_interval]))
        "{{model}} accepted": sum by (model) (rate(specfleet_accepted_tokens_total{model=~"$model"}[$__rate_interval]))
        "{{model}} looked up": sum by (model) (rate(specfleet_lookup_tokens_total{model=~"$model"}[$__rate_interval]))
        "{{model}} looked up and accepted": |
          sum by (model) (rate(specfleet_lookup_accepted_tokens_total{model=~"$model"}[$__rate_interval]))
  - - title: Gain from learning
      about: What tuning has added to the drafter's acceptance, on text that it had not seen. On the right, its round.
      unit: percentunit
      empty: No model learns
      queries:
        "{{model}}": min by (model) (specfleet_learning_gain{model=~"$model"})
      right:
        "{{model}} round": min by (model) (specfleet_learning_round{model=~"$model"})
    - title: Remembered tokens
      about: Earlier answers that a replica drafts from.
      empty: No model has a memory
      queries:
        "{{model}}": avg by (model) (specfleet_remembered_tokens{model=~"$model"})
  - - title: Links to the pool
      about: The share of replicas that are linked to their separate drafter.
      unit: percentunit
      empty: No separate drafter
      queries:
        "{{model}}": avg by (model) (specfleet_pool_connected{model=~"$model"})
    - title: Wait for the pool
      about: The mean wait for drafts, and the part of it outside the pool's work. 0 while none are asked for.
      unit: s
      empty: No separate drafter
      queries:
        "{{model}} round trip": |
          sum by (model) (rate(specfleet_pool_round_trip_seconds_sum{model=~"$model"}[$__rate_interval])) / clamp_min(
            sum by (model) (rate(specfleet_pool_round_trip_seconds_count{model=~"$model"}[$__rate_interval])), 1e-9)
        "{{model}} link": |
          sum by (model) (rate(specfleet_pool_link_seconds_sum{model=~"$model"}[$__rate_interval])) / clamp_min(
            sum by (model) (rate(specfleet_pool_link_seconds_count{model=~"$model"}[$__rate_interval])), 1e-9)
    - title: Drafts a second from the pool
      about: Those ready ahead were drafted while the target verified. On the right, steps that waited in vain.
      empty: No separate drafter
      queries:
        "{{model}} received": sum by (model) (rate(specfleet_pool_drafts_total{model=~"$model"}[$__rate_interval]))
        "{{model}} ready ahead": |
          sum by (model) (rate(specfleet_pool_run_ahead_hits_total{model=~"$model"}[$__rate_interval]))
      right:
        "{{model}} deadlines missed": |
          sum by (model) (rate(specfleet_pool_deadline_misses_total{model=~"$model"}[$__rate_interval]))
