title: Service
about: What clients see.
rows:
  - - title: Requests
      about: Requests that ended, whatever their status.
      kind: stat
      unit: reqps
      queries:
        requests: sum(rate(specfleet_requests_total{model=~"$model"}[$__rate_interval])) or vector(0)
    - title: Refused or failed
      about: The share of requests that got a 429 or a 5xx, but not for their key's own limits or priority.
      kind: stat
      unit: percentunit
      queries:
        share: |
          sum(rate(specfleet_requests_total{model=~"$model", status=~"429|5..", throttled=""}[$__rate_interval]))
          / (sum(rate(specfleet_requests_total{model=~"$model"}[$__rate_interval])) > 0) or vector(0)
    - title: Nodes that answer
      about: Nodes that Prometheus could read at its last try.
      kind: stat
      queries:
        nodes: sum(up{job="specfleet"})
    - title: Alerts
      about: Those that are firing, if Prometheus has specfleet's rules.
      kind: stat
      queries:
        firing: count(ALERTS{alertname=~"Specfleet.+", alertstate="firing", model=~"$model|"}) or vector(0)
  - - title: Time to the first token
      about: From when a replica takes the request. Percentiles are estimated within vLLM's buckets.
      unit: s
      queries:
        "{{model}} median": |
          histogram_quantile(0.5, sum by (model, le) (
            rate(vllm:time_to_first_token_seconds_bucket{model=~"$model"}[$__rate_interval])))
        "{{model}} 95%": |
          histogram_quantile(0.95, sum by (model, le) (
            rate(vllm:time_to_first_token_seconds_bucket{model=~"$model"}[$__rate_interval])))
      limits:
        "{{model}} target": max by (model) (specfleet_first_token_target_seconds{model=~"$model"})
    - title: Time per token
      about: Each request's mean, so a step that gains several tokens counts for them all.
      unit: s
      queries:
        "{{model}} median": |
          histogram_quantile(0.5, sum by (model, le) (
            rate(vllm:request_time_per_output_token_seconds_bucket{model=~"$model"}[$__rate_interval])))
        "{{model}} 95%": |
          histogram_quantile(0.95, sum by (model, le) (
            rate(vllm:request_time_per_output_token_seconds_bucket{model=~"$model"}[$__rate_interval])))
      limits:
        "{{model}} target": max by (model) (specfleet_per_token_target_seconds{model=~"$model"})
  - - title: Requests by status
      about: 429 is a full queue or a key's limit, 503 no replica, 499 a client that left. Requests for no known model count too.
      unit: reqps
      queries:
        "{{status}} {{model}}": |
          sum by (model, status) (rate(specfleet_requests_total{model=~"$model|"}[$__rate_interval]))
    - title: Requests by key
      about: By the name of the API key.
      kind: stack
      unit: reqps
      queries:
        "key {{key}}": sum by (key) (rate(specfleet_requests_total{model=~"$model"}[$__rate_interval]))
    - title: Tokens a second
      about: Generated for clients, and read from their prompts.
      queries:
        "{{model}} generated": sum by (model) (rate(vllm:generation_tokens_total{model=~"$model"}[$__rate_interval]))
      right:
        "{{model}} prompt": sum by (model) (rate(vllm:prompt_tokens_total{model=~"$model"}[$__rate_interval]))
  - - title: Generated tokens by key
      about: A second, counted as requests end. `specfleet usage` has the totals by day.
      kind: stack
      queries:
        "key {{key}}": sum by (key) (rate(specfleet_generated_tokens_total{model=~"$model"}[$__rate_interval]))
    - title: Prompt tokens by key
      about: A second, with those that were found in the prefix cache.
      kind: stack
      queries:
        "key {{key}}": sum by (key) (rate(specfleet_prompt_tokens_total{model=~"$model"}[$__rate_interval]))
  - - title: Requests in hand
      about: A request waits in a gateway for a replica, then in the engine for room in a batch.
      queries:
        "{{model}} running": sum by (model) (vllm:num_requests_running{model=~"$model"})
        "{{model}} waiting in engines": sum by (model) (vllm:num_requests_waiting{model=~"$model"})
        "{{model}} waiting in gateways": sum by (model) (specfleet_gateway_waiting{model=~"$model"})
    - title: Caches
      about: KV cache in use on the fullest replica, and the share of prompt tokens found in the prefix cache.
      unit: percentunit
      queries:
        "{{model}} KV in use": max by (model) (vllm:kv_cache_usage_perc{model=~"$model"})
        "{{model}} prefix hits": |
          sum by (model) (rate(vllm:prefix_cache_hits_total{model=~"$model"}[$__rate_interval]))
          / clamp_min(sum by (model) (rate(vllm:prefix_cache_queries_total{model=~"$model"}[$__rate_interval])), 1e-9)
    - title: Failovers and crashes
      about: Requests a minute whose replica died, by what became of them; and engine crashes in the last 30 minutes.
      queries:
        "{{model}} {{outcome}}": |
          60 * sum by (model, outcome) (rate(specfleet_failovers_total{model=~"$model"}[$__rate_interval]))
      right:
        "{{model}} crashes": max by (model) (specfleet_engine_crashes{model=~"$model"})
