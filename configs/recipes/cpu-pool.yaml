# cpu-demo with its drafter in a pool, on a core of its own. It needs two cores and 12 GiB of memory.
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
      max_k: 15
      placement: separate
      pool:
        engine: {kv_cache_memory_bytes: 512M}
