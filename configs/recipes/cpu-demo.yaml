# SmolLM2-1.7B drafted by SmolLM2-135M, on a CPU with 10 GiB of memory.
version: 1
models:
  - name: chat
    model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    accelerator: cpu
    engine:
      max_model_len: 4096
      kv_cache_memory_bytes: 2G
      enable_auto_tool_choice: true
      tool_call_parser: xlam
    speculation:
      method: draft_model
      drafter: HuggingFaceTB/SmolLM2-135M-Instruct
      max_k: 15  # A draft ends where it stops paying, so a high ceiling costs nothing.
