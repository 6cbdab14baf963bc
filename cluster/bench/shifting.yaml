# Load and workload both change, so that no one K suits every phase.
version: 1
phases:
  - {workload: code, concurrency: 1, requests: 2}
  - {workload: chat, concurrency: 16, requests: 16, max_tokens: 32}
  - {workload: code-edit, concurrency: 1, requests: 2, max_tokens: 96}
  - {workload: maths, concurrency: 4, requests: 4}
  - {workload: chat, concurrency: 1, requests: 2}
