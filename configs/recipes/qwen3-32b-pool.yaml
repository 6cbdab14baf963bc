# A target on MI355X, drafted by a pool on a GPU of its own. This pairing is ours, and has no published figures.
version: 1
models:
  - name: qwen3-32b
    model: Qwen/Qwen3-32B
    accelerator: MI355X
    tensor_parallel: 2
    engine:
      max_model_len: 32768
      async_scheduling: false  # A separate drafter needs that.
    speculation:
      method: draft_model
      drafter: Qwen/Qwen3-0.6B
      max_k: 7
      placement: separate
      pool:
        accelerator: MI355X  # Or a cheaper kind, such as MI300X.
        tensor_parallel: 1
        replicas: 1
