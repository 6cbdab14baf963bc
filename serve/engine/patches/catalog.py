"""Every place where we replace a part of vLLM, use a private name of its, or work around it.

`tests/serve/engine/test_patches.py` checks this list against our code, and fails when the source of anything
in `upstream` changes. The tests beside it show which of the bugs vLLM still has.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Patch:
    file: str
    """Where our side of it is, relative to `serve/engine`."""
    names: list[str]
    """The attributes and variables that the file sets, and the private names that it uses."""
    upstream: list[str]
    """The code that it replaces or relies on, as `module:qualified.name`."""
    reason: str


PATCHES = [
    # The API server
    Patch(
        file="patches/request_validation.py",
        names=["request_body_to_args", "_validate_value_with_model_field", "_type_adapter", "validator"],
        upstream=[
            "fastapi.dependencies.utils:request_body_to_args",
            "fastapi.dependencies.utils:_validate_value_with_model_field",
        ],
        reason="Validation reports every error of every list item, so a request of 9 KB can take gigabytes, "
        "and it runs on the event loop. Ours stops at the first bad item, and can run in a thread.",
    ),
    Patch(
        file="patches/request_errors.py",
        names=["middleware_stack"],
        upstream=[
            "vllm.entrypoints.serve.exception_handling.register:init_exception_handler",
            "vllm.entrypoints.serve.exception_handling.error_response:create_error_response",
        ],
        reason="vLLM chooses a status by the exception's type, so a field of the wrong type can get a 500, "
        "and a bug that raises ValueError an unlogged 400. Our handlers go by where it was raised, and a log "
        "filter removes its message, which may quote the request.",
    ),
    Patch(
        file="patches/request_errors.py",
        names=["create_messages", "count_tokens"],
        upstream=[
            "vllm.entrypoints.anthropic.api_router:create_messages",
            "vllm.entrypoints.anthropic.api_router:count_tokens",
        ],
        reason="The Anthropic routes catch every exception themselves, so our handlers would never see one.",
    ),
    Patch(
        file="patches/text_limit.py",
        names=["__call__", "encode"],
        upstream=[
            "transformers.tokenization_utils_base:PreTrainedTokenizerBase.__call__",
            "transformers.tokenization_utils_base:PreTrainedTokenizerBase.encode",
        ],
        reason="vLLM tokenises the whole text of `/tokenize` and of a prompt that it may truncate, however "
        "long.",
    ),
    Patch(
        file="patches/parsers.py",
        names=["parser_cls", "parser"],
        upstream=[
            "vllm.parser.abstract_parser:DelegatingParser.parse_delta",
            "vllm.parser.engine.parser_engine:ParserEngine.parse_delta",
        ],
        reason="A reasoning or tool-call parser that gets several tokens at once can lose a tool call, so "
        "ours feeds it one token at a time.",
    ),
    Patch(
        file="api/preparation.py",
        names=["_executor", "submit"],
        upstream=["vllm.renderers.base:_SwappableExecutor"],
        reason="All requests share one thread for tokenising, so a large one holds up the rest. It gets its "
        "own.",
    ),
    Patch(
        file="tenants.py",
        names=["process_for_engine_async"],
        upstream=["vllm.renderers.base:BaseRenderer.process_for_engine_async"],
        reason="vLLM caches an image under the `uuid` that its client chose, so one tenant could name "
        "another's.",
    ),
    Patch(
        file="api/llm.py",
        names=["add_request_async"],
        upstream=["vllm.v1.engine.core_client:AsyncMPClient.add_request_async"],
        reason="vLLM has no hook between its input processor and the engine. There we salt a request with "
        "its tenant, add the tokens that a lost replica generated, and hold back sequences beyond its share.",
    ),
    Patch(
        file="api/llm.py",
        names=["process_inputs"],
        upstream=["vllm.v1.engine.input_processor:InputProcessor.process_inputs"],
        reason="Some sampling options that vLLM accepts kill its engine: a seed past 64 bits, "
        "and long lists of tokens on V2. `api/sampler_limits.py` answers them with a 400.",
    ),
    Patch(
        file="api/feeder.py",
        names=["process_outputs"],
        upstream=["vllm.v1.engine.output_processor:OutputProcessor.process_outputs"],
        reason="Only the output processor sees one choice of an unstreamed answer end, which lets the next "
        "begin.",
    ),
    Patch(
        file="api/metering.py",
        names=["arrival_time"],
        upstream=["vllm.v1.metrics.stats:IterationStats.update_from_output"],
        reason="A batch key's requests are meant to wait, which must not look like a slow replica to the "
        "scaling policy and the alerts. So vLLM's latency metrics count them from when they start.",
    ),
    Patch(
        file="api/replay.py",
        names=["queue", "is_prefilling"],
        upstream=["vllm.v1.engine.output_processor:RequestState.make_request_output"],
        reason="vLLM cannot resume a request, so a lost replica's tokens are played through its output "
        "processor to restore the detokenizer and the parsers.",
    ),
    Patch(
        file="api/server.py",
        names=["server"],
        upstream=["vllm.entrypoints.serve.exception_handling.handlers.vllm_error:engine_error_handler"],
        reason="When its engine dies, vLLM tells its uvicorn server to exit. A replica has none, so it gets "
        "a stub.",
    ),
    Patch(
        file="arguments.py",
        names=["_option_string_actions"],
        upstream=["vllm.utils.argparse_utils:FlexibleArgumentParser.parse_args"],
        reason="vLLM's parser exits on a bad option, and has no public list of its flags from which to "
        "suggest one.",
    ),
    # Grammars
    Patch(
        file="api/llm.py",
        names=["structured_outputs_config"],
        upstream=["vllm.v1.engine.input_processor:InputProcessor._validate_params"],
        reason="vLLM validates a grammar on the event loop, with no limit. The sandbox does that in its "
        "place.",
    ),
    Patch(
        file="grammars/sandbox.py",
        names=["_validate_structured_outputs", "VLLM_REGEX_COMPILATION_TIMEOUT_S"],
        upstream=[
            "vllm.sampling_params:SamplingParams._validate_structured_outputs",
            "vllm.v1.structured_output.utils:compile_regex_with_timeout",
        ],
        reason="The sandbox runs vLLM's own validation, under its limits on CPU time and memory and without "
        "vLLM's timeout.",
    ),
    Patch(
        file="grammars/backends.py",
        names=["_backend"],
        upstream=["vllm.v1.structured_output:StructuredOutputManager.grammar_init"],
        reason="vLLM chooses a backend for each grammar, but compiles all with the one that the first "
        "needed.",
    ),
    Patch(
        file="grammars/guard.py",
        names=["_create_grammar", "executor", "fill_bitmask_parallel_threshold", "_grammar_bitmask"],
        upstream=["vllm.v1.structured_output:StructuredOutputManager"],
        reason="vLLM compiles and follows grammars with no time limit, while the whole batch waits. We wrap "
        "its manager, and time every call in one thread that can be abandoned.",
    ),
    Patch(
        file="grammars/pacing.py",
        names=["next_decode_eligible_step"],
        upstream=["vllm.v1.core.sched.scheduler:Scheduler.schedule"],
        reason="vLLM has no public way to leave a running request out of a step, which a slow grammar needs.",
    ),
    # The engine core and the scheduler
    Patch(
        file="scheduling/engine_core.py",
        names=["_initialize_effective_attention_block_size"],
        upstream=[
            "vllm.v1.engine.core:EngineCore.__init__",
            "vllm.v1.engine.core:EngineCore._initialize_effective_attention_block_size",
        ],
        reason="A scheduler is never given the executor, which it needs to call the workers. This is the "
        "core's first call once both exist.",
    ),
    Patch(
        file="scheduling/engine_core.py",
        names=["post_step"],
        upstream=["vllm.v1.engine.core:EngineCore.post_step"],
        reason="Our own draft loop and a pool draft after the step's tokens have left for the clients.",
    ),
    Patch(
        file="scheduling/engine_core.py",
        names=["call_specfleet_scheduler", "profile_specfleet_steps"],
        upstream=["vllm.v1.engine.core:EngineCoreProc._handle_client_request"],
        reason="A utility call reaches only methods of the engine core, and the replica needs the "
        "scheduler's, and a profile of its steps.",
    ),
    Patch(
        file="scheduling/scheduler.py",
        names=["dynamic_sd_lookup"],
        upstream=["vllm.v1.core.sched.scheduler:Scheduler.schedule"],
        reason="vLLM takes K from a fixed table by batch size. We fill it with the largest K, and the "
        "planner then asks for less.",
    ),
    Patch(
        file="scheduling/fair_share.py",
        names=["waiting", "_preempt_request"],
        upstream=[
            "vllm.v1.core.sched.request_queue:FCFSRequestQueue",
            "vllm.v1.core.sched.scheduler:Scheduler.schedule",
            "vllm.v1.core.sched.scheduler:Scheduler._preempt_request",
        ],
        reason="vLLM's queues know no tenants, and it preempts only for a request that is already running.",
    ),
    Patch(
        file="scheduling/scheduler.py",
        names=["_free_request"],
        upstream=["vllm.v1.core.sched.scheduler:Scheduler._free_request"],
        reason="It is the one method through which every finished or aborted request passes.",
    ),
    Patch(
        file="scheduling/scheduler.py",
        names=["_reserve_prefill_lookahead"],
        upstream=[
            "vllm.v1.core.sched.scheduler:Scheduler._reserve_prefill_lookahead",
            "vllm.v1.attention.backends.utils:split_decodes_and_prefills",
        ],
        reason="With asynchronous scheduling on some attention backends, a draft of another length than its "
        "batch's attends to rejected tokens. This method has the last word on a row's length.",
    ),
    Patch(
        file="scheduling/scheduler.py",
        names=["_handle_blocked_waiting_request"],
        upstream=["vllm.v1.core.sched.scheduler:Scheduler._handle_blocked_waiting_request"],
        reason="A resumed request's grammar must be advanced over its earlier tokens as soon as it has "
        "compiled. It is also where a waiting request can be passed over, as a batch key's may have to be.",
    ),
    Patch(
        file="resuming.py",
        names=["prefill_stats"],
        upstream=["vllm.v1.core.sched.scheduler:Scheduler.schedule"],
        reason="vLLM's prefill statistics assert that a cache hit ends within the prompt, and a resumed "
        "request's may not.",
    ),
    Patch(
        file="instructions.py",
        names=["specfleet_instructions", "specfleet_seconds", "specfleet_states"],
        upstream=["vllm.v1.core.sched.output:SchedulerOutput", "vllm.v1.outputs:ModelRunnerOutput"],
        reason="The messages between the scheduler and the workers have no field for extensions, so we add "
        "attributes, which survive pickling.",
    ),
    Patch(
        file="capabilities.py",
        names=[],
        upstream=["vllm.v1.worker.gpu_model_runner:GPUModelRunner._input_fits_in_drafter"],
        reason="A request beyond the drafter's context gives its batch drafts of token 0 (V1), or positions "
        "out of range (V2). A step with such a request gets no drafts.",
    ),
    # The model runners
    Patch(
        file="workers/runner.py",
        names=["use_aux_hidden_state_outputs"],
        upstream=[
            "vllm.v1.worker.gpu_model_runner:GPUModelRunner.execute_model",
            "vllm.v1.worker.gpu.model_runner:GPUModelRunner.execute_model",
        ],
        reason="A runner keeps the target's hidden states only for a head in its own engine. We need them "
        "for a head in a pool and for training, and a pool's stub target has none to give.",
    ),
    Patch(
        file="workers/runner_v1.py",
        names=["add_request"],
        upstream=[
            "vllm.v1.worker.gpu_input_batch:InputBatch.add_request",
            "vllm.v1.worker.gpu_model_runner:GPUModelRunner._bookkeeping_sync",
        ],
        reason="V1 is sent only the prompt of a new request, and a resumed one has output tokens too. And it "
        "rewinds the batch's generators after a chunk of prefill, which kills the engine on a CPU.",
    ),
    Patch(
        file="workers/runner_v1.py",
        names=["propose_draft_token_ids"],
        upstream=["vllm.v1.worker.gpu_model_runner:GPUModelRunner.propose_draft_token_ids"],
        reason="It lets the drafter skip steps and catch up later. And P-EAGLE crashes when K falls, so it "
        "drafts its whole block, which the scheduler cuts.",
    ),
    Patch(
        file="workers/runner_v1.py",
        names=["_prepare_inputs"],
        upstream=["vllm.v1.worker.gpu_model_runner:GPUModelRunner._prepare_inputs"],
        reason="With asynchronous scheduling, the host counts drafts in flight as accepted, and some "
        "attention backends read the context lengths from the host. We copy the true ones back from the "
        "device.",
    ),
    Patch(
        file="workers/draft_loop.py",
        names=["_determine_batch_execution_and_padding", "_get_positions", "_get_slot_mapping"],
        upstream=[
            "vllm.v1.spec_decode.llm_base_proposer:SpecDecodeBaseProposer.propose",
            "vllm.v1.spec_decode.llm_base_proposer:SpecDecodeBaseProposer._determine_batch_execution_and_padding",
            "vllm.v1.spec_decode.llm_base_proposer:SpecDecodeBaseProposer._get_positions",
            "vllm.v1.spec_decode.llm_base_proposer:SpecDecodeBaseProposer._get_slot_mapping",
        ],
        reason="V1's proposer can only draft K tokens for a whole batch. We run single passes on its "
        "buffers, on which its GPU graphs were captured.",
    ),
    Patch(
        file="workers/runner_v2.py",
        names=["propose"],
        upstream=[
            "vllm.v1.worker.gpu.model_runner:GPUModelRunner.sample_tokens",
            "vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator:TargetDependentARSpeculator.propose",
            "vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator:MultiModuleMTPSpeculator.propose",
        ],
        reason="It lets the drafter skip steps and catch up later, and keeps the drafts that came from a "
        "pool.",
    ),
    Patch(
        file="workers/runner_v2.py",
        names=["make_lora_inputs"],
        upstream=["vllm.v1.worker.gpu.lora_utils:LoraState.make_lora_inputs"],
        reason="With drafts, an adapter's output layer is applied to other requests' logits.",
    ),
    Patch(
        file="workers/reloading.py",
        names=["weight_loader"],
        upstream=["vllm.v1.worker.gpu_worker:Worker.start_draft_weight_update"],
        reason="vLLM's own update of a drafter needs a trainer in its process group, and would write to the "
        "layers that a head shares with its target.",
    ),
    Patch(
        file="workers/runner_v2.py",
        names=["num_speculative_steps"],
        upstream=["vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator:StandaloneARSpeculator.propose"],
        reason="A draft model makes every pass that it was configured for, whatever K is.",
    ),
    Patch(
        file="workers/runner_v2.py",
        names=["_generate_draft"],
        upstream=["vllm.v1.worker.gpu.spec_decode.dflash.speculator:DFlashSpeculator.propose"],
        reason="A block drafter drafts its whole block at K=0, where it only needs to store the context.",
    ),
    Patch(
        file="workers/runner_v2.py",
        names=["use_local_argmax_reduction"],
        upstream=["vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator.sample_draft"],
        reason="As an option it stops a drafter that lacks it from loading, so we turn it on after loading.",
    ),
    Patch(
        file="workers/short_blocks.py",
        names=[
            *("init_cudagraph_manager", "capture", "query_cudagraph_manager", "num_speculative_steps"),
            *(
                "num_query_per_req",
                "sample_col",
                "draft_tokens",
                "draft_token_confidence_probs",
                "_anchor_idx",
            ),
        ],
        upstream=[
            "vllm.v1.worker.gpu.spec_decode.dflash.speculator:DFlashSpeculator",
            "vllm.v1.worker.gpu.spec_decode.dspark.speculator:DSparkSpeculator",
            "vllm.v1.worker.gpu.cudagraph_utils:profile_cudagraph_memory",
        ],
        reason="A block drafter drafts its longest block whatever K is, which is costly in a large batch.",
    ),
    Patch(
        file="workers/graphs.py",
        names=["init_cudagraph_manager", "_capture_descs", "_candidates"],
        upstream=[
            "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager",
            "vllm.v1.worker.gpu.model_runner:GPUModelRunner.initialize_kv_cache",
        ],
        reason="vLLM captures full graphs for one K, or with a table many times too many, of which one K's "
        "hide another's. We list the graphs and their dispatch ourselves.",
    ),
    Patch(
        file="workers/graphs.py",
        names=["capture", "num_speculative_tokens_per_batch_size"],
        upstream=[
            "vllm.v1.worker.gpu.spec_decode.target_dependent_ar.cudagraph_utils:SpeculatorCudaGraphManager"
        ],
        reason="Without a table, the graph of a head's passes would make all of them, whatever K is.",
    ),
    Patch(
        file="workers/step_timer.py",
        names=["get_output"],
        upstream=[
            "vllm.v1.worker.gpu.async_utils:AsyncOutput",
            "vllm.v1.worker.gpu_model_runner:AsyncGPUModelRunnerOutput",
        ],
        reason="A step's time on the device is known only once its tokens have reached the host.",
    ),
    Patch(
        file="workers/worker.py",
        names=["cudagraph_metrics"],
        upstream=["vllm.compilation.cuda_graph:CUDAGraphStat"],
        reason="The scheduler needs to know how each step was launched. As an option, this would also print "
        "a table in the log every few seconds.",
    ),
    # Sampling
    Patch(
        file="workers/sampler_v2.py",
        names=["rejection_sample", "_DRAFT_NOISE_SALT"],
        upstream=[
            "vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler._verify",
            "vllm.v1.worker.gpu.sample.sampler:Sampler._sample_random",
            "vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator.sample_draft",
        ],
        reason="vLLM's ratio test makes sampled text depend on K. Under our rule it does not, and a sampled "
        "draft can share the target's noise.",
    ),
    Patch(
        file="workers/sampler_v2.py",
        names=[
            "_verify_in_chunks",
            "_verify",
            "_get_logprobs_tensors",
            "compute_topk_scores",
            "get_logprobs_dims",
        ],
        upstream=[
            "vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler",
            "vllm.v1.worker.gpu.model_runner:GPUModelRunner.sample",
        ],
        reason="In a step with drafts, V2 ignores `logprob_token_ids`.",
    ),
    Patch(
        file="workers/sampler_v1.py",
        names=["_sample", "in_spec_mode", "_draft_token_req_ids", "_get_draft_token_ids_cpu"],
        upstream=[
            "vllm.v1.worker.gpu_model_runner:GPUModelRunner._sample",
            "vllm.v1.sample.sampler:Sampler",
            "vllm.v1.sample.metadata:SamplingMetadata",
            "vllm.v1.sample.thinking_budget_state:ThinkingBudgetStateHolder._apply_forcing_to_logits",
        ],
        reason="V1's rejection sampler makes sampled text depend on K, and lacks `min_p`, `logit_bias` and "
        "`logprob_token_ids`. On a CPU, one sampled request can also garble its whole batch (vllm#55005).",
    ),
    Patch(
        file="workers/sampler_v1.py",
        names=["gather_specific_token_logprobs"],
        upstream=["vllm.v1.sample.sampler:Sampler.gather_specific_token_logprobs"],
        reason="One request with `logprob_token_ids` takes the top logprobs from the rest of its batch.",
    ),
    Patch(
        file="workers/runner_v1.py",
        names=["logitsprocs_need_output_token_ids", "_enable_probabilistic_draft_probs"],
        upstream=[
            "vllm.v1.worker.gpu_input_batch:InputBatch.update_async_output_token_ids",
            "vllm.v1.spec_decode.llm_base_proposer:SpecDecodeBaseProposer.__init__",
        ],
        reason="Our rule needs the true count of a request's tokens, and drafts without noise of their own.",
    ),
    Patch(
        file="draws.py",
        names=[],
        upstream=[
            "vllm.v1.sample.ops.topk_topp_sampler:random_sample",
            "vllm.v1.sample.ops.topk_topp_sampler:TopKTopPSampler.forward_cpu",
        ],
        reason="We repeat the sampler's draws, to bring a seeded request's generator to any of its tokens.",
    ),
    Patch(
        file="api/sampler_limits.py",
        names=["_validate_spec_decode"],
        upstream=["vllm.sampling_params:SamplingParams._validate_spec_decode"],
        reason="It refuses `min_p` and `logit_bias`, which our verification applies.",
    ),
    # On CPUs
    Patch(
        file="cpu/layers.py",
        names=["_spec_forward", "_unpacked_conv_weight"],
        upstream=[
            "vllm.model_executor.layers.mamba.ops.cpu.gdn_attention:_spec_forward",
            "vllm.model_executor.layers.mamba.ops.cpu.gdn_attention:_unpacked_conv_weight",
        ],
        reason="Linear attention (Qwen3-Next, Qwen3.5) gives wrong tokens after a draft shorter than "
        "`max_k`.",
    ),
    Patch(
        file="cpu/layers.py",
        names=["_normalize_context_k", "_k_norm_weights", "_rms_norm_eps"],
        upstream=["vllm.model_executor.models.qwen3_dflash:DFlashQwen3Model._normalize_context_k"],
        reason="DFlash and DSpark normalise every layer's context keys with layer 0's weights.",
    ),
    Patch(
        file="cpu/layers.py",
        names=["bgmv_expand", "bgmv_expand_slice"],
        upstream=[
            "vllm.lora.ops.torch_ops.lora_ops:bgmv_expand",
            "vllm.lora.ops.torch_ops.lora_ops:bgmv_expand_slice",
        ],
        reason="In a batch with LoRA adapters, the base model's requests are answered with one of them.",
    ),
    Patch(
        file="cpu/matmul.py",
        names=["dispatch_cpu_unquantized_gemm"],
        upstream=["vllm.model_executor.layers.utils:dispatch_cpu_unquantized_gemm"],
        reason="Without 16-bit arithmetic, a matmul takes as long for each token as for the first, so "
        "speculation cannot gain. Ours works in eager mode only, and repacking the weights lengthens the "
        "start.",
    ),
    Patch(
        file="cpu/drafter.py",
        names=["load_model", "dispatch_cpu_unquantized_gemm"],
        upstream=[
            "vllm.v1.spec_decode.llm_base_proposer:SpecDecodeBaseProposer.load_model",
            "vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator.load_model",
        ],
        reason="A draft pass takes as long as reading its weights, so a draft model gets 8-bit copies as it "
        "loads.",
    ),
    Patch(
        file="cpu/drafter.py",
        names=["forward"],
        upstream=[
            "vllm.model_executor.layers.layernorm:RMSNorm",
            "vllm.model_executor.layers.activation:SiluAndMul",
        ],
        reason="In eager mode these layers run as many small operations, so a draft model gets vLLM's fused "
        "kernels.",
    ),
    Patch(
        file="cpu/graphs.py",
        names=["forward", "use_direct_call"],
        upstream=[
            "vllm.model_executor.layers.attention.attention:Attention.forward",
            "vllm.v1.attention.backends.cpu_attn:CPUAttentionMetadata",
        ],
        reason="A CPU has no graphs, and Python takes much of a small draft pass. We record its kernels and "
        "replay them.",
    ),
    # Environment variables
    Patch(
        file="options.py",
        names=["VLLM_MAX_STOP_STRINGS"],
        upstream=["vllm.entrypoints.generate.base.protocol:StopParam"],
        reason="vLLM allows 4 stop strings, and agents send more.",
    ),
    Patch(
        file="options.py",
        names=["TORCH_COMPILE_DISABLE"],
        upstream=[
            "vllm.v1.sample.ops.logprobs:batched_count_greater_than",
            "vllm.v1.sample.ops.topk_topp_sampler:compiled_random_sample",
        ],
        reason="On a CPU even an eager engine compiles its sampler, in the middle of a request, while all "
        "others wait.",
    ),
    Patch(
        file="options.py",
        names=["VLLM_CPU_OMP_THREADS_BIND", "OMP_NUM_THREADS", "KMP_BLOCKTIME"],
        upstream=["vllm.utils.ompmultiprocessing:OMPProcessManager"],
        reason="vLLM's own binding wants a NUMA node for each rank, and would put every model on the same "
        "cores.",
    ),
    Patch(
        file="options.py",
        names=["VLLM_ENABLE_V1_MULTIPROCESSING"],
        upstream=["vllm.platforms.cpu:CpuPlatform.check_and_update_config"],
        reason="On a CPU vLLM gives even a lone worker its own process, which costs a third of the start and "
        "0.7 GiB.",
    ),
    Patch(
        file="../../configs/schema/methods.py",
        names=["NUMBA_THREADING_LAYER"],
        upstream=["vllm.v1.spec_decode.ngram_proposer:NgramProposer.batch_propose"],
        reason="On a CPU, `ngram` starts Numba, whose default threading layer leaves the engine on one "
        "thread.",
    ),
]
