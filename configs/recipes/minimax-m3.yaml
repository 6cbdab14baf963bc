# Published for MI355X. docs/recipes.md gives the source.
version: 1
models:
  - name: minimax-m3
    model: MiniMaxAI/MiniMax-M3-MXFP8
    accelerator: MI355X
    tensor_parallel: 8
    engine:
      reasoning_parser: minimax_m3
      tool_call_parser: minimax_m3
      enable_auto_tool_choice: true
      language_model_only: true
      block_size: 128
      attention_backend: TRITON_ATTN
      attention_config: {indexer_kv_dtype: fp8}
      linear_backend: emulation
    env:
      VLLM_ROCM_USE_AITER: 1
      VLLM_ROCM_QUICK_REDUCE_QUANTIZATION: INT4
      VLLM_ROCM_USE_AITER_MOE: 1
      VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS: 1
      VLLM_USE_BREAKABLE_CUDAGRAPH: 0
drafters:
  - speculation:
      method: eagle3
      drafter: Inferact/MiniMax-M3-EAGLE3
      max_k: 4
      engine: {attention_backend: TRITON_ATTN}
