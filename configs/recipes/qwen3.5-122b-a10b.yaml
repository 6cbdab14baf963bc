# Published for MI300X. docs/recipes.md gives the source.
version: 1
models:
  - name: qwen3.5-122b-a10b
    model: Qwen/Qwen3.5-122B-A10B
    accelerator: MI355X
    tensor_parallel: 4
    engine:
      max_num_batched_tokens: 32768
drafters:
  - speculation:
      method: mtp
      max_k: 7
  - speculation:
      method: dflash
      drafter: z-lab/Qwen3.5-122B-A10B-DFlash
      max_k: 7
