"""The names that vLLM 0.32.0 accepts, listed because importing it takes seconds. A test compares them."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


OPTIONS = _names("""
    additional_config aggregate_engine_logging all2all_backend allow_credentials
    allow_deprecated_quantization allowed_headers allowed_local_media_path allowed_media_domains
    allowed_methods allowed_origins anthropic_disabled_thinking_effort api_key api_server_count
    async_scheduling attention_backend attention_config aux_output_config block_size chat_template
    chat_template_content_format code_revision cohere_format cohere_is_reasoning_model
    collect_detailed_traces compilation_config config config_format convert cp_kv_cache_interleave_size
    cpu_distributed_timeout_seconds cpu_offload_gb cpu_offload_params cudagraph_capture_sizes
    cudagraph_metrics custom_histogram_buckets data_parallel_address data_parallel_backend
    data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb
    data_parallel_rank data_parallel_rpc_port data_parallel_size data_parallel_size_local
    data_parallel_start_rank data_parallel_supervisor_port dbo_decode_token_threshold
    dbo_prefill_token_threshold dcp_comm_backend dcp_kv_cache_interleave_size dcp_q_replicate
    decode_context_parallel_size default_chat_template_kwargs default_mm_loras device_ids
    device_memory_utilization diffusion_config disable_access_log_for_endpoints disable_cascade_attn
    disable_chunked_mm_input disable_custom_all_reduce disable_fastapi_docs
    disable_hybrid_kv_cache_manager disable_log_stats disable_nccl_for_dp_synchronization
    disable_sliding_window disable_uvicorn_access_log distributed_executor_backend
    distributed_timeout_seconds download_dir dp_supervisor_probe_failure_threshold
    dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s dp_sync_interval dtype
    ec_manager_config ec_transfer_config elastic_ep_max_dp_size enable_auto_tool_choice
    enable_batch_sharded_sampling enable_chunked_prefill enable_cumem_allocator enable_dbo
    enable_elastic_ep enable_ep_weight_filter enable_eplb enable_expert_parallel enable_fault_tolerance
    enable_flash_late_interaction enable_flashinfer_autotune enable_force_include_usage enable_hc_sp
    enable_layerwise_nvtx_tracing enable_log_deltas enable_log_outputs enable_log_requests
    enable_logging_iteration_details enable_lora enable_mamba_cache_stochastic_rounding
    enable_mamba_shared_prefix_checkpoint enable_mfu_metrics enable_mixed_moe_lora_format
    enable_mm_embeds enable_moe_shared_loras enable_nccl_comm_suspend enable_offline_docs
    enable_per_request_metrics enable_prefix_caching enable_prompt_embeds enable_prompt_tokens_details
    enable_request_id_headers enable_return_routed_experts enable_scale_out enable_server_load_tracking
    enable_shm_tensor_arena enable_sleep_mode enable_ssl_refresh enable_tokenizer_info_endpoint
    enable_tower_connector_lora enable_trace_replay enforce_eager engram_config eplb_config
    exclude_tools_when_tool_choice_none expert_placement_strategy fail_on_environ_validation
    fault_tolerance_config fingerprint_mode fingerprint_value fully_sharded_loras gdn_prefill_backend
    generation_config gpu_memory_utilization grpc grpc_port h11_max_header_count
    h11_max_incomplete_event_size headless help hf_config_path hf_overrides hf_token host
    ignore_patterns interleave_mm_strings io_processor_plugin ir_op_priority jit_monitor_mode
    jit_monitor_verbose kda_decode_backend kda_prefill_backend kernel_config kv_cache_dtype
    kv_cache_dtype_skip_layers kv_cache_memory_bytes kv_cache_metrics kv_cache_metrics_sample
    kv_events_config kv_offloading_backend kv_offloading_size kv_sharing_fast_prefill kv_transfer_config
    language_model_only limit_mm_per_prompt linear_backend load_format log_config_file log_error_stack
    log_level logging_config logits_processors logprobs_mode long_prefill_token_threshold
    long_prefill_token_threshold_adaptive lora_dtype lora_modules lora_target_modules mamba_backend
    mamba_block_size mamba_cache_dtype mamba_cache_mode mamba_cache_philox_rounds mamba_ssm_cache_dtype
    mamba_ssu_algorithm master_addr master_port max_cpu_loras max_cudagraph_capture_size max_log_len
    max_logprobs max_lora_cls_labels max_lora_rank max_loras max_model_len max_num_active_seqs
    max_num_batched_tokens max_num_queued_reqs max_num_queued_tokens max_num_scheduled_tokens
    max_num_seqs max_parallel_loading_workers media_io_kwargs middleware mm_device_do_normalize
    mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path
    mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path mm_encoder_only mm_encoder_tp_mode
    mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type
    mm_processor_device mm_processor_kwargs mm_shm_cache_max_object_size_mb mm_tensor_ipc model
    model_class_overrides model_impl model_loader_extra_config moe_backend nnodes node_rank
    num_gpu_blocks_override numa_bind numa_bind_cpus numa_bind_nodes offload_backend offload_group_size
    offload_num_in_group offload_params offload_prefetch_step optimization_level otlp_traces_endpoint
    override_generation_config per_request_spec_decode_metrics performance_mode pipeline_parallel_size
    pooler_config port prefill_context_parallel_size prefill_schedule_interval
    prefix_cache_retention_interval prefix_caching_hash_algo prefix_match_unit profiler_config
    pt_load_map_location quantization quantization_config ray_workers_use_nsight reasoning_config
    reasoning_parser reasoning_parser_plugin renderer_num_workers replayssm_buffer_len response_role
    return_sampling_mask return_tokens_as_token_ids revision root_path runner safetensors_load_strategy
    safetensors_prefetch_block_size safetensors_prefetch_num_threads scheduler_cls
    scheduler_reserve_full_isl scheduling_policy seed served_model_name show_hidden_metrics_for_version
    shutdown_timeout skip_mm_profiling skip_tokenizer_init sleep_mode_offload_cudagraph
    sleep_preserve_parameter_names sparse_indexer_topk_backend spec_method spec_model spec_tokens
    specialize_active_lora speculative_config sse_keep_alive_interval ssl_ca_certs ssl_cert_reqs
    ssl_certfile ssl_ciphers ssl_keyfile stream_interval structured_outputs_config swa_bounded_replay
    tensor_parallel_size tokenizer tokenizer_mode tokenizer_revision tokens_only tool_call_parser
    tool_parser_plugin tool_server tool_strict_level trust_remote_code trust_request_chat_template
    trust_request_mm_kwargs ubatch_size uds use_fp64_gumbel use_replayssm use_tqdm_on_load
    uvicorn_log_level video_pruning_method video_pruning_rate watermark watermark_config
    weight_transfer_config worker_cls worker_extension_cls
""")
"""The options of `vllm serve`, without their `no_` forms."""

SPECULATIVE_KEYS = _names("""
    attention_backend code_revision disable_eagle_block_drop disable_padded_drafter_batch
    draft_load_config draft_model_config draft_parallel_config draft_sample_method
    draft_tensor_parallel_size dspark_draft_topk enable_adaptive_verification enforce_eager
    index_share_for_mtp_iteration kv_cache_dtype max_model_len method model moe_backend
    num_speculative_tokens num_speculative_tokens_per_batch_size parallel_drafting prompt_lookup_max
    prompt_lookup_min quantization rejection_sample_method revision suffix_decoding_max_cached_requests
    suffix_decoding_max_spec_factor suffix_decoding_max_tree_depth suffix_decoding_min_token_prob
    synthetic_acceptance_length synthetic_acceptance_rates target_model_config target_parallel_config
    tensor_parallel_size use_heterogeneous_vocab use_local_argmax_reduction
""")
"""The keys of `--speculative-config`."""

REMOVED_OPTIONS = {
    **dict.fromkeys(
        _names("""
            calculate_kv_scales device disable_async_output_proc disable_frontend_multiprocessing
            disable_log_requests disable_logprobs_during_spec_decoding enable_prompt_adapter
            enable_reasoning engine_use_ray logits_processor_pattern long_lora_scaling_factors
            lora_extra_vocab_size max_context_len_to_capture max_long_partial_prefills
            max_num_partial_prefills max_prompt_adapter_token max_prompt_adapters max_seq_len_to_capture
            multi_step_stream_outputs num_lookahead_slots num_scheduler_steps override_neuron_config
            preemption_mode prompt_adapters qlora_adapter_name_or_path quantization_param_path
            scheduler_delay_factor spec_decoding_acceptance_method speculative_disable_by_batch_size
            speculative_disable_mqa_scorer swap_space tokenizer_pool_extra_config tokenizer_pool_size
            tokenizer_pool_type use_v2_block_manager worker_use_ray
        """),
        "",
    ),
    **dict.fromkeys(
        _names("""
            ngram_prompt_lookup_max ngram_prompt_lookup_min num_speculative_tokens
            speculative_draft_tensor_parallel_size speculative_max_model_len speculative_model
            speculative_model_quantization
        """),
        "the model's `speculation`",
    ),
    **dict.fromkeys(
        _names("""
            guided_decoding_backend guided_decoding_disable_additional_properties
            guided_decoding_disable_any_whitespace guided_decoding_disable_fallback
        """),
        "`structured_outputs_config`",
    ),
    **dict.fromkeys(("rope_scaling", "rope_theta"), "`hf_overrides`"),
    "cuda_graph_sizes": "`cudagraph_capture_sizes`",
    "disable_mm_preprocessor_cache": "`mm_processor_cache_gb: 0`",
    "override_pooler_config": "`pooler_config`",
    "task": "`runner` or `convert`",
}
"""Options of earlier vLLM versions, each with its replacement if it has one."""

REMOVED_SPECULATIVE_KEYS = _names("""
    acceptance_method disable_by_batch_size disable_log_stats disable_logprobs disable_mqa_scorer
    posterior_alpha posterior_threshold speculative_token_tree
""")

HEADS = _names("""
    DFlash2DraftModel DFlashDraftModel DFlashLagunaForCausalLM DFlashMuseGlimmerAssistantModel
    DSparkDraftModel DSparkV41DraftModel Eagle3DeepseekV2ForCausalLM Eagle3DeepseekV3ForCausalLM
    Eagle3LlamaForCausalLM Eagle3MiniMaxM2ForCausalLM Eagle3Qwen2_5vlForCausalLM Eagle3Qwen3ForCausalLM
    Eagle3Qwen3vlForCausalLM Gemma4DSparkModel K3DSparkModel LiLiCorrDraftModel LlamaForCausalLMEagle3
    PEagleDraftModel PeagleLlamaForCausalLM PeagleQwen3ForCausalLM Qwen3DSparkModel Qwen3OmniDSparkModel
""")
"""The architectures of EAGLE-3, P-EAGLE, DFlash and DSpark heads."""

MTP_TARGETS = _names("""
    BailingMoeV2_5ForCausalLM BailingMoeV3ForCausalLM BailingMoeV3VLForConditionalGeneration
    Glm4MoeForCausalLM Glm4MoeLiteForCausalLM GlmOcrForConditionalGeneration MiMoForCausalLM
    MiMoV2FlashForCausalLM MiMoV2ForCausalLM MiMoV2OmniForCausalLM MiniMaxM3SparseForConditionalGeneration
    NemotronH_Omni_Reasoning_V3 NemotronH_Super_Omni_Reasoning_V3 Step3p5ForCausalLM
    Step3p7ForConditionalGeneration bailing_hybrid deepseek_v3 deepseek_v32 deepseek_v4 dots3_note
    ernie4_5_moe exaone4_5 exaone4_5_text exaone_moe glm5_next glm_moe_dsa hy_v3 hy_v4 inkling_mm_model
    inkling_model intern_s2_preview interns2_mobius kimi_k3 longcat_flash minimax_m3_vl nemotron_h
    nemotron_h_puzzle pangu_ultra_moe qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_next qwen4_exp
    qwen4_exp_text step3p5 step3p7
""")
"""The architectures and model types whose MTP layers it can run."""

ATTENTION_BACKENDS = _names("""
    AMX_MLA B12X CPU_ATTN CPU_MLA CUSTOM CUTLASS_MLA CUTLASS_MSA FLASHINFER FLASHINFER_MLA
    FLASHINFER_MLA_SPARSE FLASHINFER_MLA_SPARSE_DSV4 FLASHINFER_MLA_SPARSE_DSV41
    FLASHINFER_MLA_SPARSE_SM120 FLASHINFER_MLA_SPARSE_SM90 FLASHMLA FLASHMLA_MEGA_ATTN_DSV41
    FLASHMLA_SPARSE FLASHMLA_SPARSE_DSV4 FLASHMLA_SPARSE_DSV41 FLASH_ATTN FLASH_ATTN_DIFFKV
    FLASH_ATTN_MLA FLASH_ATTN_MLA_SPARSE FLEX_ATTENTION HPC_ATTN MINIMAX_M3_SPARSE NO_ATTENTION
    ROCM_AITER_FA ROCM_AITER_MLA ROCM_AITER_MLA_SPARSE ROCM_AITER_TRITON_MLA ROCM_AITER_UNIFIED_ATTN
    ROCM_ATTN ROCM_FLASHMLA_SPARSE_DSV4 ROCM_SEGMENTED_ATTN TOKENSPEED_MLA TORCH_SDPA TRITON_ATTN
    TRITON_ATTN_DIFFKV TRITON_FLASHINFER TRITON_FLASH_ATTN TRITON_MLA TRITON_MSA TURBOQUANT ULTRAQUANT
    XPU_MLA_SPARSE
""")
"""For the target and for the drafter."""
