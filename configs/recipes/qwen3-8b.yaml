# Published for MI300X, and P-EAGLE for A100. docs/recipes.md gives the sources.
version: 1
models:
  - name: qwen3-8b
    model: Qwen/Qwen3-8B
    accelerator: MI355X
    tensor_parallel: 1
    engine:
      max_model_len: 4096
      gpu_memory_utilization: 0.85
drafters:
  - speculation:
      method: dspark
      drafter: deepseek-ai/dspark_qwen3_8b_block7
      max_k: 7
      engine: {enable_adaptive_verification: true}
  - speculation:
      method: eagle3
      drafter: RedHatAI/Qwen3-8B-Thinking-speculator.eagle3
      max_k: 7
  - speculation:
      method: dflash
      drafter: z-lab/Qwen3-8B-DFlash-b16
      max_k: 7
  - speculation:
      method: peagle
      drafter: RedHatAI/Qwen3-8B-speculator.peagle
      max_k: 7
