# The comparisons behind docs/performance.md, sized for `cpu-demo` on two cores: about an hour.
# Each load meets the fixed Ks that suit it: long drafts for one stream, short ones for a crowd.
version: 1
contests:
  - work: &one {workload: code, concurrency: 1, requests: 1, max_tokens: 80}
    against: [none, vllm:5, pinned:7]
  - work: {<<: *one, workload: chat}
    against: [none, vllm:3, pinned:3]
  - work: {<<: *one, workload: maths}
    against: [none]
  - work: {<<: *one, workload: code-edit}
    against: [vllm:5, pinned:7, ngram:15]
  - name: code, 1 at once, temperature 0.7
    work: {<<: *one, temperature: 0.7}
    against: [none]
  - name: chat, 1 at once, temperature 0.7
    work: {<<: *one, workload: chat, temperature: 0.7}
    against: [none]

  - work: &eight {workload: code, concurrency: 8, requests: 8, max_tokens: 32}
    against: [none, vllm:3, pinned:3]
  - work: {<<: *eight, workload: chat}
    against: [none, vllm:1, pinned:3]
  - name: code, 8 kept full
    work: &full {<<: *eight, requests: 24}
    against: [pinned:3, pinned:5]
  - name: chat, 8 kept full
    work: {<<: *full, workload: chat}
    against: [pinned:1, pinned:3]
  - work: &many {workload: code, concurrency: 32, requests: 32, max_tokens: 32}
    against: [none]
  - work: {<<: *many, workload: chat}
    against: [none]

  - trace: shifting
    against: [none, vllm:3, table, pinned:3]

  - work: &same {workload: code, concurrency: 1, requests: 4, max_tokens: 32}
    k: 3
    against: [vllm:3]
  - work: {<<: *same, concurrency: 4}
    k: 3
    against: [vllm:3]
