# SmolLM2-360M drafted by SmolLM2-135M, on a CPU with 5 GiB of memory.
version: 1
models:
  - name: chat
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    accelerator: cpu
    engine:
      max_model_len: 4096
      kv_cache_memory_bytes: 512M
      enable_auto_tool_choice: true
      tool_call_parser: xlam
    speculation:
      method: draft_model
      drafter: HuggingFaceTB/SmolLM2-135M-Instruct
