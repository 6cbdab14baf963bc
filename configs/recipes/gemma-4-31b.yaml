# Published for MI300X. docs/recipes.md gives the source.
version: 1
models:
  - name: gemma-4-31b
    model: google/gemma-4-31B-it
    accelerator: MI355X
    tensor_parallel: 2
    engine:
      reasoning_parser: gemma4
      tool_call_parser: gemma4
      enable_auto_tool_choice: true
      language_model_only: true
      max_num_batched_tokens: 16384
      max_model_len: 32768
drafters:
  - speculation:
      method: dflash
      drafter: z-lab/gemma-4-31B-it-DFlash
      max_k: 11
      engine: {attention_backend: TRITON_ATTN}
    engine: {attention_backend: TRITON_ATTN}
  - speculation:
      method: gemma4_mtp
      drafter: google/gemma-4-31B-it-assistant
      max_k: 4
  - speculation:
      method: eagle3
      drafter: RedHatAI/gemma-4-31B-it-speculator.eagle3
      max_k: 5
  - speculation:
      method: dspark
      drafter: RedHatAI/gemma-4-31B-it-speculator.dspark
      max_k: 7
      engine: {attention_backend: TRITON_ATTN, enable_adaptive_verification: true}
    engine: {attention_backend: TRITON_ATTN}
