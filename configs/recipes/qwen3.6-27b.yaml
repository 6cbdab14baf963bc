# Published for MI300X. docs/recipes.md gives the source.
version: 1
models:
  - name: qwen3.6-27b
    model: Qwen/Qwen3.6-27B
    accelerator: MI355X
    tensor_parallel: 2
    engine:
      max_num_batched_tokens: 32768
drafters:
  - speculation:
      method: mtp
      max_k: 5
  - speculation:
      method: dflash
      drafter: z-lab/Qwen3.6-27B-DFlash
      max_k: 7
