# For models that are often idle. After five idle minutes the last replica goes,
# and the next request waits for one to start.
version: 1
min_replicas: 0
max_replicas: 8
first_token_ms: 5000
per_token_ms: 100
scale_up_delay_s: 120
scale_down_delay_s: 300
load_headroom: 0
priority: -10
