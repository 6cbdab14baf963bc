# The recipes' models, so that they can be simulated offline. Sizes are approximate.
#
# `kv_kb` is for each token of a short request, and `long_kv_kb` leaves out the layers that keep only a window.
#
# `acceptance` is the one chance for every position that gives the published mean accepted length at the
# recipe's max_k, averaged over GSM8K, MATH-500, HumanEval and MBPP. Those lengths are from "Exploring
# Speculative Decoding in vLLM on AMD GPUs", by AMD and Embedded LLM, August 2026. Chat is usually lower.
google/gemma-4-26B-A4B-it:
  {context: 262144, weight_gb: 49, active_billions: 4, layers: 30, kv_kb: 225, long_kv_kb: 20,
   acceptance: {gemma4_mtp: 0.91, dflash: 0.85}}
google/gemma-4-31B-it:
  {context: 262144, weight_gb: 60, active_billions: 31, layers: 60, kv_kb: 901, long_kv_kb: 82,
   acceptance: {dflash: 0.88, gemma4_mtp: 0.92, eagle3: 0.83}}
moonshotai/Kimi-K2.5:
  {context: 262144, weight_gb: 581, active_billions: 32, layers: 61, kv_kb: 70, kv_shards: 1,
   acceptance: {dflash: 0.85}}
MiniMaxAI/MiniMax-M3-MXFP8:
  {context: 1048576, weight_gb: 428, active_billions: 23, layers: 60, kv_kb: 123, kv_shards: 4,
   acceptance: {eagle3: 0.88}}
Qwen/Qwen3-8B:
  {context: 40960, weight_gb: 16.4, active_billions: 8, layers: 36, kv_kb: 147,
   acceptance: {dspark: 0.92, eagle3: 0.8}}
Qwen/Qwen3-30B-A3B:
  {context: 40960, weight_gb: 61, active_billions: 3, layers: 48, kv_kb: 98, kv_shards: 4}
Qwen/Qwen3.5-27B:
  {context: 262144, weight_gb: 54, active_billions: 27, layers: 64, kv_kb: 66, kv_shards: 4,
   acceptance: {dflash: 0.88}}
Qwen/Qwen3.5-122B-A10B:
  {context: 262144, weight_gb: 244, active_billions: 10, layers: 48, kv_kb: 25, kv_shards: 2,
   acceptance: {mtp: 0.91, dflash: 0.81}}
Qwen/Qwen3.6-27B:
  {context: 262144, weight_gb: 54, active_billions: 27, layers: 64, kv_kb: 66, kv_shards: 4,
   acceptance: {mtp: 0.88}}
Qwen/Qwen3.6-35B-A3B:
  {context: 262144, weight_gb: 70, active_billions: 3, layers: 40, kv_kb: 20, kv_shards: 2,
   acceptance: {dflash: 0.88, mtp: 0.87}}
HuggingFaceTB/SmolLM2-1.7B-Instruct:
  {context: 8192, weight_gb: 3.42, active_billions: 1.7, layers: 24, kv_kb: 197}
HuggingFaceTB/SmolLM2-360M-Instruct:
  {context: 8192, weight_gb: 0.72, active_billions: 0.36, layers: 32, kv_kb: 41, ranks: [1, 5]}
HuggingFaceTB/SmolLM2-135M-Instruct:
  {context: 8192, weight_gb: 0.27, active_billions: 0.135, layers: 30, kv_kb: 23, ranks: [1, 3]}
Qwen/Qwen3-32B:
  {context: 40960, weight_gb: 65.5, active_billions: 32, layers: 64, kv_kb: 262}
Qwen/Qwen3-0.6B:
  {context: 40960, weight_gb: 1.2, active_billions: 0.6, layers: 28, kv_kb: 115}
