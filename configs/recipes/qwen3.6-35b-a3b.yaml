# Published for MI300X. docs/recipes.md gives the source.
version: 1
models:
  - name: qwen3.6-35b-a3b
    model: Qwen/Qwen3.6-35B-A3B
    accelerator: MI355X
    tensor_parallel: 2
    engine:
      reasoning_parser: qwen3
      tool_call_parser: qwen3_xml
      enable_auto_tool_choice: true
      max_num_batched_tokens: 16384
    env:
      VLLM_ROCM_USE_AITER: 1
drafters:
  - speculation:
      method: dflash
      drafter: z-lab/Qwen3.6-35B-A3B-DFlash
      max_k: 7
  - speculation:
      method: mtp
      max_k: 6
      engine: {moe_backend: triton}
