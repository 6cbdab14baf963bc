# The comparisons behind docs/pool.md, sized for `cpu-pool` on two cores. Run it with --no-lookup.
version: 1
contests:
  - work: &one {workload: code, concurrency: 1, requests: 1, max_tokens: 80}
    against: [colocated, colocated:all]
    repeats: 5
  - work: &chat {<<: *one, workload: chat}
    against: [colocated, colocated:all]
  - work: {<<: *chat, max_tokens: 32}
    pool: dead
    against: [none]
    repeats: 5
