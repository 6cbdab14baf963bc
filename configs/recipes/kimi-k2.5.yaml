# Published for MI300X. docs/recipes.md gives the source.
version: 1
models:
  - name: kimi-k2.5
    model: moonshotai/Kimi-K2.5
    accelerator: MI355X
    tensor_parallel: 4
    engine:
      reasoning_parser: kimi_k2
      tool_call_parser: kimi_k2
      enable_auto_tool_choice: true
      language_model_only: true
      trust_remote_code: true
    env:
      VLLM_ROCM_USE_AITER: 1
      VLLM_ROCM_QUICK_REDUCE_QUANTIZATION: INT4
drafters:
  - speculation:
      method: dflash
      drafter: z-lab/Kimi-K2.5-DFlash
      max_k: 7
  - speculation:
      method: eagle3
      drafter: lightseekorg/kimi-k2.5-eagle3-mla
      max_k: 5
