# For batch work: full batches, and a queue is borne for a while.
version: 1
min_replicas: 1
max_replicas: 16
first_token_ms: 10000
per_token_ms: 100
scale_up_delay_s: 60
scale_down_delay_s: 300
load_headroom: 0.05
