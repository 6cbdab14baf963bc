# For people who are waiting: tight targets, spare capacity, and replicas that are slow to leave.
version: 1
min_replicas: 1
max_replicas: 16
first_token_ms: 500
per_token_ms: 20
scale_up_delay_s: 0
scale_down_delay_s: 600
load_headroom: 0.15
priority: 10
