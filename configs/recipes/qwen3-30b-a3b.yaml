# Published for A100. docs/recipes.md gives the source.
version: 1
models:
  - name: qwen3-30b-a3b
    model: Qwen/Qwen3-30B-A3B
    accelerator: MI355X
    tensor_parallel: 2
drafters:
  - speculation:
      method: dflash
      drafter: RedHatAI/Qwen3-30B-A3B-speculator.dflash
      max_k: 7
