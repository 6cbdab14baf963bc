"""vLLM's configuration for a recipe: a tiny model's with the same method, given the recipe's options."""

import copy
import os
from unittest import mock

from vllm import EngineArgs
from vllm.config import CompilationConfig, CUDAGraphMode
from vllm.model_executor.models import registry

from configs.load.catalogue import recipe_names
from configs.schema.fleet import Model
from serve.engine.options import engine_environment, engine_options
from tests.heads import speculation

# The two kinds of GPU share their options, and would get the same simulated device.
GPU_RECIPES = [name for name in recipe_names() if not (name.startswith("cpu") or name.endswith("mi300x"))]
# vLLM's defaults on a large GPU.
DEFAULTS = {"max_num_seqs": 1024, "max_num_batched_tokens": 8192, "max_model_len": 32768}
# By vLLM's source: the targets whose backends split decodes from prefills, and those not compiled.
SPLITS_DECODES = {"moonshotai/Kimi-K2.5", "MiniMaxAI/MiniMax-M3-MXFP8"}
NO_PIECEWISE_GRAPHS = {"MiniMaxAI/MiniMax-M3-MXFP8"}


def config_for(model, options, heads):
    """`options` are ours or a rival's. It also sets the variable that chooses the model runner."""
    runner = "VLLM_USE_V2_MODEL_RUNNER"
    os.environ[runner] = engine_environment(model).get(runner, "1")
    options = DEFAULTS | options
    config = copy.deepcopy(_tiny_config(heads, model.speculation.method, model.speculation.placement))
    config.device_config.device_type = "cuda"
    config.model_config.enforce_eager = False
    config.model_config.max_model_len = options["max_model_len"]
    config.cache_config.enable_prefix_caching = False  # No two prompts share a prefix.
    scheduling = config.scheduler_config
    scheduling.async_scheduling = options.get("async_scheduling", True)
    scheduling.max_num_seqs = options["max_num_seqs"]
    scheduling.max_num_batched_tokens = options["max_num_batched_tokens"]
    if given := options.get("speculative_config"):
        drafting = config.speculative_config
        drafting.draft_model_config.max_model_len = options["max_model_len"]
        drafting.num_speculative_tokens = given["num_speculative_tokens"]
        drafting.num_speculative_tokens_per_batch_size = given.get("num_speculative_tokens_per_batch_size")
        drafting.enable_adaptive_verification = given.get("enable_adaptive_verification", False)
    else:
        config.speculative_config = None

    is_compiled = model.model not in NO_PIECEWISE_GRAPHS
    mode = CUDAGraphMode.FULL_AND_PIECEWISE if is_compiled else CUDAGraphMode.FULL_DECODE_ONLY
    config.compilation_config = CompilationConfig(mode=3, cudagraph_mode=mode)
    config.compilation_config.set_splitting_ops_for_v1(config.parallel_config.all2all_backend)
    config._set_cudagraph_sizes()
    return config


_made = {}


def _tiny_config(heads, method, placement):
    if (method, placement) not in _made:
        file = speculation(heads, method)
        file["speculation"]["placement"] = placement
        options = engine_options(Model(name="tiny", accelerator="cpu", **file))
        with (
            mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),
            mock.patch("vllm.config.VllmConfig.__post_init__"),  # It wants Triton for V2.
        ):
            _made[method, placement] = EngineArgs(**options).create_engine_config()
    return _made[method, placement]
