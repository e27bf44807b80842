# Written by record.py, which says how to use it.
version: 1
signatures:
  vllm.distributed.device_communicators.base_device_communicator:DeviceCommunicatorBase.all_gather: self,
    input_, dim=-1
  vllm.distributed.device_communicators.xpu_communicator:XpuCommunicator.__init__: self, cpu_group,
    device=None, device_group=None, unique_name='', use_all2all=False
  vllm.distributed.device_communicators.xpu_communicator:XpuCommunicator.all_gatherv: self,
    input_, dim=0, sizes=None
  vllm.distributed.device_communicators.xpu_communicator:XpuCommunicator.all_reduce: self, input_
  vllm.distributed.device_communicators.xpu_communicator:XpuCommunicator.reduce_scatterv: self,
    input_, dim=-1, sizes=None
  vllm.engine.arg_utils:EngineArgs.create_model_config: self
  vllm.engine.arg_utils:EngineArgs.create_speculative_config: self, target_model_config, target_parallel_config
  vllm.entrypoints.launchers.launcher:serve_http: app, sock, enable_ssl_refresh=False, peer_loads=None,
    **uvicorn_kwargs
  vllm.lora.dp_manager:DPLoRAManager.ensure_loaded: self, request
  vllm.lora.model_manager:LoRAModelManager.activate_adapter: self, lora_id
  vllm.lora.punica_wrapper.punica_base:PunicaWrapperABC.apply_lora_full_linear: self, y, x,
    weight_stacked, bias_stacked, module_enabled
  vllm.lora.punica_wrapper.punica_base:PunicaWrapperBase.__init__: self, max_num_batched_tokens,
    max_batches, device, **kwargs
  vllm.lora.punica_wrapper.punica_base:PunicaWrapperBase.add_expand: self, y, x, lora_b_stacked,
    output_slices, offset_start=0, add_inputs=True, **kwargs
  vllm.lora.punica_wrapper.punica_base:PunicaWrapperBase.add_lora_embedding: self, y, x, lora_b_stacked,
    add_inputs=True, **kwargs
  vllm.lora.punica_wrapper.punica_base:PunicaWrapperBase.add_lora_linear: self, y, x, lora_a_stacked,
    lora_b_stacked, scale, output_slices, *, buffer=None, **kwargs
  vllm.lora.punica_wrapper.punica_base:PunicaWrapperBase.add_lora_logits: self, y, x, lora_a_stacked,
    lora_b_stacked, scale, *, buffer=None, **kwargs
  vllm.lora.punica_wrapper.punica_base:PunicaWrapperBase.add_shrink: self, y, x, lora_a_stacked,
    scale, **kwargs
  vllm.lora.punica_wrapper.punica_base:PunicaWrapperBase.update_metadata: self, mapping, lora_index_to_id,
    max_loras, vocab_size, **kwargs
  vllm.model_executor.custom_op:CustomOp.forward_oot: self, *args, **kwargs
  vllm.model_executor.kernels.linear.base:LinearKernel.apply_weights: self, layer, x, bias=None
  vllm.model_executor.kernels.linear.base:LinearKernel.can_implement: cls, config
  vllm.model_executor.kernels.linear.base:LinearKernel.is_supported: cls, compute_capability=None
  vllm.model_executor.kernels.linear.base:LinearKernel.process_weights_after_loading: self,
    layer
  vllm.model_executor.layers.attention_layer_base:AttentionLayerBase.get_attn_backend: self
  vllm.model_executor.layers.attention_layer_base:AttentionLayerBase.get_kv_cache_config: self,
    vllm_config
  vllm.model_executor.layers.fused_moe.fused_moe_method_base:FusedMoEMethodBase.__init__: self,
    moe
  vllm.model_executor.layers.fused_moe.fused_moe_method_base:FusedMoEMethodBase.apply: self,
    layer, x, topk_weights, topk_ids, shared_experts, shared_experts_input
  vllm.model_executor.layers.fused_moe.fused_moe_method_base:FusedMoEMethodBase.create_weights: self,
    layer, num_experts, hidden_size, intermediate_size_per_partition, params_dtype, **extra_weight_attrs
  vllm.model_executor.layers.fused_moe.fused_moe_method_base:FusedMoEMethodBase.get_fused_moe_quant_config: self,
    layer
  vllm.model_executor.layers.fused_moe.fused_moe_method_base:FusedMoEMethodBase.is_monolithic: self
  vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts._get_quant_method: self,
    prefix, quant_config, moe_config
  vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts.update_expert_map_info: self
  vllm.model_executor.layers.fused_moe.router.base_router:BaseRouter._compute_routing: self,
    hidden_states, router_logits, indices_type, *, input_ids=None
  vllm.model_executor.layers.fused_moe.router.fused_moe_router:FusedMoERouter.masks_padding: self
  vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router:FusedTopKBiasRouter._compute_routing: self,
    hidden_states, router_logits, indices_type, *, input_ids=None
  vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router:FusedTopKBiasRouter.masks_padding: self
  vllm.model_executor.layers.fused_moe.router.fused_topk_router:FusedTopKRouter._compute_routing: self,
    hidden_states, router_logits, indices_type, *, input_ids=None
  vllm.model_executor.layers.fused_moe.router.fused_topk_router:FusedTopKRouter.masks_padding: self
  vllm.model_executor.layers.fused_moe.router.grouped_topk_router:GroupedTopKRouter._compute_routing: self,
    hidden_states, router_logits, indices_type, *, input_ids=None
  vllm.model_executor.layers.fused_moe.router.grouped_topk_router:GroupedTopKRouter.masks_padding: self
  vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method:UnquantizedFusedMoEMethod.apply: self,
    layer, x, topk_weights, topk_ids, shared_experts, shared_experts_input
  vllm.model_executor.layers.linear:LinearMethodBase.apply: self, layer, x, bias=None
  vllm.model_executor.layers.linear:LinearMethodBase.create_weights: self, layer, input_size_per_partition,
    output_partition_sizes, input_size, output_size, params_dtype, **extra_weight_attrs
  vllm.model_executor.layers.linear:UnquantizedLinearMethod.__init__: self
  vllm.model_executor.layers.linear:UnquantizedLinearMethod.apply: self, layer, x, bias=None
  vllm.model_executor.layers.mamba.ops.causal_conv1d:causal_conv1d_fn: x, weight, bias, conv_states,
    query_start_loc, cache_indices=None, has_initial_state=None, activation='silu', pad_slot_id=PAD_SLOT_ID,
    null_block_id=NULL_BLOCK_ID, metadata=None, validate_data=False
  vllm.model_executor.layers.mamba.ops.causal_conv1d:causal_conv1d_update: x, conv_state, weight,
    bias=None, activation=None, conv_state_indices=None, num_accepted_tokens=None, query_start_loc=None,
    max_query_len=-1, null_block_id=NULL_BLOCK_ID, validate_data=False, out=None, enable_pdl=False
  vllm.model_executor.layers.mamba.ops.gather_initial_states:gather_initial_states: state, indices,
    has_initial_state, dtype=None
  vllm.model_executor.layers.mamba.ops.gdn_replayssm:gdn_replayssm_verify: mixed_qkv, a, b,
    A_log, dt_bias, state, d_cache, k_cache, g_cache, ring_start, num_committed, slot_indices,
    cu_seqlens, out, *, max_query_len, logical_window, scale
  vllm.model_executor.layers.mamba.ops.scatter_states:scatter_states: state, src, indices
  vllm.model_executor.layers.mla:MultiHeadLatentAttentionWrapper.__init__: self, hidden_size,
    num_heads, scale, qk_nope_head_dim, qk_rope_head_dim, v_head_dim, q_lora_rank, kv_lora_rank,
    mla_modules, cache_config=None, quant_config=None, prefix='', skip_topk=False, non_causal_multi_token_decode=False,
    allow_short_prefill_indexer_scoring_skip=False, fuse_qkv_rmsnorm=False, shardq_eligible=False
  vllm.model_executor.layers.mla:MultiHeadLatentAttentionWrapper.forward: self, positions, hidden_states,
    llama_4_scaling=None, skip_o_proj=False
  vllm.model_executor.layers.quantization.base_config:QuantizationConfig.__init__: self
  vllm.model_executor.layers.quantization.base_config:QuantizationConfig.apply_vllm_mapper: self,
    hf_to_vllm_mapper
  vllm.model_executor.layers.quantization.base_config:QuantizationConfig.from_config: cls, config
  vllm.model_executor.layers.quantization.base_config:QuantizationConfig.get_config_filenames: ''
  vllm.model_executor.layers.quantization.base_config:QuantizationConfig.get_min_capability: cls
  vllm.model_executor.layers.quantization.base_config:QuantizationConfig.get_name: self
  vllm.model_executor.layers.quantization.base_config:QuantizationConfig.get_quant_method: self,
    layer, prefix
  vllm.model_executor.layers.quantization.base_config:QuantizationConfig.get_supported_act_dtypes: self
  vllm.model_executor.layers.quantization.base_config:QuantizationConfig.maybe_update_config: self,
    model_name, hf_config=None, revision=None
  vllm.model_executor.layers.quantization.base_config:QuantizationConfig.override_quantization_method: cls,
    hf_quant_cfg, user_quant, hf_config=None
  vllm.model_executor.layers.quantization.base_config:QuantizeMethodBase.apply: self, layer,
    *args, **kwargs
  vllm.model_executor.layers.quantization.base_config:QuantizeMethodBase.create_weights: self,
    layer, *weight_args, **extra_weight_attrs
  vllm.model_executor.layers.quantization.base_config:QuantizeMethodBase.process_weights_after_loading: self,
    layer
  vllm.model_executor.layers.rotary_embedding.mrope:MRotaryEmbedding.__init__: self, head_size,
    rotary_dim, max_position_embeddings, base, is_neox_style, dtype, mrope_section=None, mrope_interleaved=False,
    *, positions_factor=4, scaling_factor=None, beta_fast=32, beta_slow=1, mscale=None, mscale_all_dim=None,
    attention_factor=None, truncate=True
  vllm.model_executor.model_loader.base_loader:BaseModelLoader.create_model: self, vllm_config,
    model_config, prefix=''
  vllm.platforms.interface:Platform.apply_config_platform_defaults: cls, vllm_config
  vllm.platforms.interface:Platform.check_and_update_config: cls, vllm_config
  vllm.platforms.interface:Platform.get_attn_backend_cls: cls, selected_backend, attn_selector_config,
    num_heads=None
  vllm.platforms.interface:Platform.get_current_memory_usage: cls, device=None
  vllm.platforms.interface:Platform.get_default_ir_op_priority: cls, vllm_config
  vllm.platforms.interface:Platform.get_device_communicator_cls: cls
  vllm.platforms.interface:Platform.get_device_name: cls, device_id=0
  vllm.platforms.interface:Platform.get_mla_prefill_backend_cls: cls, mla_selector_config
  vllm.platforms.interface:Platform.get_punica_wrapper: cls
  vllm.platforms.interface:Platform.import_ir_kernels: cls
  vllm.platforms.interface:Platform.import_kernels: cls
  vllm.platforms.interface:Platform.is_current_stream_capturing: cls
  vllm.platforms.interface:Platform.is_sleep_mode_available: self
  vllm.platforms.interface:Platform.manual_seed_all: cls, seed
  vllm.platforms.interface:Platform.num_compute_units: cls, device_id=0
  vllm.platforms.interface:Platform.pre_register_and_update: cls, parser=None
  vllm.platforms.interface:Platform.register_triton_kernel_overrides: cls
  vllm.platforms.interface:Platform.set_device: cls, device
  vllm.platforms.interface:Platform.support_hybrid_kv_cache: cls
  vllm.platforms.interface:Platform.support_static_graph_mode: cls
  vllm.platforms.interface:Platform.supported_dtypes: self
  vllm.profiler.wrapper:WorkerProfiler.__init__: self, profiler_config
  vllm.profiler.wrapper:WorkerProfiler._profiler_step: self
  vllm.profiler.wrapper:WorkerProfiler._start: self
  vllm.profiler.wrapper:WorkerProfiler._stop: self
  vllm.profiler.wrapper:WorkerProfiler.annotate_context_manager: self, name
  vllm.profiler.wrapper:WorkerProfiler.set_output_name: self, worker_name
  vllm.profiler.wrapper:WorkerProfiler.set_profiler_kwargs: self, profiler_kwargs
  vllm.sampling_params:BeamSearchParams.configure_logprobs: self, sampling_params, config
  vllm.third_party.flash_linear_attention.ops.fused_recurrent:fused_recurrent_gated_delta_rule_packed_decode: mixed_qkv,
    a, b, A_log, dt_bias, scale, initial_state, out, ssm_state_indices, use_qk_l2norm_in_kernel=False
  vllm.third_party.flash_linear_attention.ops.fused_sigmoid_gating:fused_sigmoid_gating_delta_rule_update: A_log,
    a, b, dt_bias, q, k, v, beta=1.0, threshold=20.0, scale=None, initial_state=None, inplace_final_state=True,
    cu_seqlens=None, ssm_state_indices=None, num_accepted_tokens=None, use_qk_l2norm_in_kernel=False,
    is_kda=False, beta_scale=1.0
  vllm.third_party.flash_linear_attention.ops.layernorm_guard:warmup_layer_norm_fwd: '*, max_num_tokens,
    rows_per_token, groups_per_row, group_size, x_dtype, weight_dtype, device, norm_before_gate,
    is_rms_norm, activation'
  vllm.transformers_utils.config:maybe_override_with_speculators: model, tokenizer, trust_remote_code,
    revision=None, vllm_speculative_config=None, hf_token=None, **kwargs
  vllm.utils.argparse_utils:FlexibleArgumentParser.parse_args: self, args=None, namespace=None
  vllm.v1.attention.backend:AttentionBackend.customize_spec: cls, spec
  vllm.v1.attention.backend:AttentionBackend.get_builder_cls: ''
  vllm.v1.attention.backend:AttentionBackend.get_impl_cls: ''
  vllm.v1.attention.backend:AttentionBackend.get_name: ''
  vllm.v1.attention.backend:AttentionBackend.get_supported_head_sizes: cls
  vllm.v1.attention.backend:AttentionBackend.get_supported_kernel_block_sizes: kv_cache_spec=None
  vllm.v1.attention.backend:AttentionBackend.is_mla: cls
  vllm.v1.attention.backend:AttentionBackend.is_sparse: cls
  vllm.v1.attention.backend:AttentionBackend.supported_kv_cache_layouts: cls
  vllm.v1.attention.backend:AttentionBackend.supports_non_causal: cls
  vllm.v1.attention.backend:AttentionBackend.supports_sliding_window: cls
  vllm.v1.attention.backend:AttentionImpl.__init__: self, num_heads, head_size, scale, num_kv_heads=None,
    alibi_slopes=None, sliding_window=None, kv_cache_dtype='auto', logits_soft_cap=None, attn_type=AttentionType.DECODER,
    kv_sharing_target_layer_name=None
  vllm.v1.attention.backend:AttentionImpl.forward: self, layer, query, key, value, kv_cache,
    attn_metadata, output, output_scale=None, output_block_scale=None
  vllm.v1.attention.backend:AttentionImplBase.process_weights_after_loading: self, act_dtype
  vllm.v1.attention.backend:AttentionMetadataBuilder.__init__: self, kv_cache_spec, layer_names,
    vllm_config, device
  vllm.v1.attention.backend:AttentionMetadataBuilder.build: self, common_prefix_len, common_attn_metadata,
    fast_build=False
  vllm.v1.attention.backend:AttentionMetadataBuilder.build_for_cudagraph_capture: self, common_attn_metadata
  vllm.v1.attention.backend:AttentionMetadataBuilder.update_draft_decode_metadata: self, metadata
  vllm.v1.attention.backend:MLAAttentionImpl.__init__: self, num_heads, head_size, scale, num_kv_heads,
    alibi_slopes, sliding_window, kv_cache_dtype, logits_soft_cap, attn_type, kv_sharing_target_layer_name,
    q_lora_rank, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, qk_head_dim, v_head_dim,
    kv_b_proj, indexer=None, q_pad_num_heads=None
  vllm.v1.attention.backend:MLAAttentionImpl.forward_mqa: self, q, kv_c_and_k_pe_cache, attn_metadata,
    layer
  vllm.v1.core.sched.async_scheduler:AsyncScheduler.__init__: self, *args, **kwargs
  vllm.v1.core.sched.async_scheduler:AsyncScheduler._update_after_schedule: self, scheduler_output
  vllm.v1.core.sched.output:NewRequestData.__repr__: self
  vllm.v1.core.sched.scheduler:Scheduler.__init__: self, vllm_config, kv_cache_config, structured_output_manager,
    block_size, hash_block_size=None, mm_registry=MULTIMODAL_REGISTRY, include_finished_set=False,
    collect_stats=False
  vllm.v1.core.sched.scheduler:Scheduler._update_after_schedule: self, scheduler_output
  vllm.v1.core.sched.scheduler:Scheduler.collect_dp_state: self
  vllm.v1.core.sched.scheduler:Scheduler.schedule: self, throttle_prefills=False
  vllm.v1.core.sched.scheduler:Scheduler.update_dp_state: self, scheduler_states, all_idle
  vllm.v1.core.sched.scheduler:Scheduler.update_from_output: self, scheduler_output, model_runner_output
  vllm.v1.engine.async_llm:AsyncLLM.do_log_stats: self
  vllm.v1.engine.core:EngineCore.step_with_batch_queue: self
  vllm.v1.engine.core:EngineCoreProc.execute_dummy_batch: self
  vllm.v1.engine.input_processor:InputProcessor.process_inputs: self, request_id, prompt, params,
    supported_tasks, arrival_time=None, lora_request=None, tokenization_kwargs=None, trace_headers=None,
    priority=0, data_parallel_rank=None, resumable=False, session_id=None, kv_hints=None
  vllm.v1.engine.utils:CoreEngineProcManager.monitor_engine_liveness: self
  vllm.v1.engine.utils:launch_core_engines: vllm_config, executor_class, collect_stats, addresses
  vllm.v1.executor.multiproc_executor:MultiprocExecutor.start_worker_monitor: self, inline=False
  vllm.v1.executor.multiproc_executor:WorkerProc._execute_worker_rpc: self, rpc_request
  vllm.v1.kv_cache_interface:create_kv_cache_views: raw, spec, num_blocks, layout, kv_cache_tensor,
    kernel_block_size=None
  vllm.v1.kv_offload.cpu.platforms.base:DeviceRuntime.create_copy_engine: self, *, device_to_cpu,
    host_memory_is_pinned, page_sizes
  vllm.v1.outputs:AsyncModelRunnerOutput.get_kv_connector_output: self
  vllm.v1.outputs:AsyncModelRunnerOutput.get_output: self
  vllm.v1.sample.ops.topk_topp_triton:apply_top_k_top_p_triton: logits, k, p
  vllm.v1.sample.ops.topk_topp_triton:is_supported: vocab_size
  vllm.v1.sample.ops.topk_topp_triton:reserve_workspace: device, rows, vocab
  vllm.v1.serial_utils:run_method: obj, method, args, kwargs
  vllm.v1.worker.gpu.attn_utils:get_attn_cg_support: attn_groups, vllm_config, checked_layer_names=None
  vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.__init__: self, vllm_config, device, cudagraph_mode,
    decode_query_lens, lora_capture_cases=None, varlen_decode=False, ubatch_runner=None, decode_request_sizes=None
  vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager._init_candidates: self
  vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.capture: self, create_forward_fn, progress_bar_desc='Capturing
    CUDA graphs', stream=None
  vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.run_fullgraph: self, desc
  vllm.v1.worker.gpu.cudagraph_utils:ModelCudaGraphManager.__init__: self, vllm_config, device,
    cudagraph_mode, decode_query_lens, lora_capture_cases=None, varlen_decode=False, ubatch_runner=None
  vllm.v1.worker.gpu.cudagraph_utils:ModelCudaGraphManager.capture: self, model, model_state,
    input_buffers, intermediate_tensors, block_tables, attn_groups, kv_cache_config, pcp_manager=None,
    use_aux_hidden_state_outputs=False, lora_capture_hook=None, progress_bar_desc='Capturing
    CUDA graphs', pp_handler=None
  vllm.v1.worker.gpu.dp_utils:dispatch_cg_and_sync_dp: cudagraph_manager, num_reqs, num_tokens,
    uniform_token_count, dp_size, dp_rank, max_query_len=None, need_eager=False, num_active_loras=0,
    parallel_config=None, allow_ubatching=False, uniform_decode=False, allow_skip_drafts=False,
    dp_sync_state=None
  vllm.v1.worker.gpu.metrics.logits:_num_nans_kernel: logits_ptr, logits_stride, num_nans_ptr,
    vocab_size, BLOCK_SIZE
  vllm.v1.worker.gpu.model_runner:GPUModelRunner.__init__: self, vllm_config, device
  vllm.v1.worker.gpu.model_runner:GPUModelRunner.add_requests: self, scheduler_output
  vllm.v1.worker.gpu.model_runner:GPUModelRunner.capture_model: self, *, profile_only=False
  vllm.v1.worker.gpu.model_runner:GPUModelRunner.execute_model: self, scheduler_output, intermediate_tensors=None,
    dummy_run=False, skip_attn_for_dummy_run=False, is_profile=False, context_len=0, valid_dummy_state_slots=False,
    randomize_inputs=False
  vllm.v1.worker.gpu.model_runner:GPUModelRunner.initialize_kv_cache: self, kv_cache_config,
    is_profiling=False, kv_cache_allocation_context=None, extensible=False
  vllm.v1.worker.gpu.model_runner:GPUModelRunner.load_model: self, load_dummy_weights=False,
    *args, model=None, weights_allocation_context=None, runtime_allocation_context=None, **kwargs
  vllm.v1.worker.gpu.model_runner:GPUModelRunner.on_target_weights_replaced: self
  vllm.v1.worker.gpu.model_runner:GPUModelRunner.prepare_dummy_attn: self, input_batch, valid_state_slots=False
  vllm.v1.worker.gpu.model_runner:GPUModelRunner.prepare_inputs: self, scheduler_output, batch_req_state,
    batch_desc, num_active_loras
  vllm.v1.worker.gpu.model_runner:GPUModelRunner.sample: self, hidden_states, input_batch, grammar_output
  vllm.v1.worker.gpu.model_runner:GPUModelRunner.sample_tokens: self, grammar_output
  vllm.v1.worker.gpu.model_runner:GPUModelRunner.shutdown: self
  vllm.v1.worker.gpu.model_runner:GPUModelRunner.update_max_model_len: self, max_model_len
  vllm.v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState.postprocess_state: self,
    idx_mapping, num_sampled, num_computed_tokens=None
  vllm.v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState.preprocess_state: self,
    input_batch, block_tables, kv_cache_config, num_computed_tokens
  vllm.v1.worker.gpu.sample.gumbel:_murmur3_fmix32: h
  vllm.v1.worker.gpu.sample.gumbel:_murmur3_rotl32: value, shift
  vllm.v1.worker.gpu.sample.gumbel:murmur3_uniform32: seed, pos, offset
  vllm.v1.worker.gpu.sample.logit_bias:apply_logit_bias: logits, expanded_idx_mapping, pos,
    num_allowed_token_ids, allowed_token_ids, num_logit_bias, logit_bias_token_ids, logit_bias,
    min_lens, num_stop_token_ids, restore_when_all_masked, stop_token_ids, check_all_masked_rows=False
  vllm.v1.worker.gpu.sample.logprob:_fill_logprob_token_ids_kernel: out_token_ids_ptr, out_token_ids_stride,
    out_valid_mask_ptr, out_valid_mask_stride, sampled_token_ids_ptr, topk_indices_ptr, topk_indices_stride,
    expanded_idx_mapping_ptr, num_per_req_token_ids_ptr, per_req_token_ids_ptr, per_req_token_ids_stride,
    NUM_TOPK, PADDED_COLS
  vllm.v1.worker.gpu.sample.output:_compact_sampling_mask_kernel: logits_ptr, logits_row_stride,
    logits_col_stride, cu_num_logits_ptr, num_sampled_tokens_ptr, token_ids_ptr, token_ids_row_stride,
    packed_mask_ptr, packed_mask_row_stride, counts_ptr, vocab_size, max_num_kept, ROWS_PER_REQUEST,
    BLOCK_SIZE
  vllm.v1.worker.gpu.sample.thinking_budget:_load_effective_token: all_token_ids_ptr, all_token_ids_stride,
    input_ids_ptr, cur_req_first_pos, req_state_idx, total_len, pos
  vllm.v1.worker.gpu.sample.thinking_budget:_update_committed_marker_cache_kernel: req_ids_ptr,
    thinking_token_budget_ptr, all_token_ids_ptr, all_token_ids_stride, total_len_ptr, cached_last_start_ptr,
    cached_last_end_ptr, cached_scan_pos_ptr, reasoning_start_token_ids_ptr, natural_reasoning_end_token_ids_ptr,
    START_LEN, NATURAL_END_LEN, MAX_LEN, BLOCK
  vllm.v1.worker.gpu.spec_decode.autoregressive.speculator:AutoRegressiveSpeculator._fused_multi_step_decode: self,
    num_reqs, num_tokens_padded, attn_metadata, slot_mappings, num_tokens_across_dp, cudagraph_runtime_mode,
    num_speculative_steps
  vllm.v1.worker.gpu.spec_decode.autoregressive.speculator:AutoRegressiveSpeculator._run_fused_multi_step_decode: self,
    num_reqs, skip_attn, batch_desc, num_tokens_across_dp, seq_lens_cpu_upper_bound, num_speculative_steps
  vllm.v1.worker.gpu.spec_decode.autoregressive.speculator:AutoRegressiveSpeculator.capture: self
  vllm.v1.worker.gpu.spec_decode.dflash.speculator:DFlashSpeculator.__init__: self, vllm_config,
    device
  vllm.v1.worker.gpu.spec_decode.dflash.speculator:DFlashSpeculator._num_graph_context_tokens: self,
    num_reqs
  vllm.v1.worker.gpu.spec_decode.dflash.speculator:DFlashSpeculator._prepare_graph_replay: self,
    input_batch, num_graph_reqs, last_hidden_states, aux_hidden_states, num_rejected, dummy_run
  vllm.v1.worker.gpu.spec_decode.dflash.speculator:DFlashSpeculator.capture: self
  vllm.v1.worker.gpu.spec_decode.dflash.speculator:DFlashSpeculator.init_cudagraph_manager: self,
    cudagraph_mode
  vllm.v1.worker.gpu.spec_decode.dflash.speculator:DFlashSpeculator.load_model: self, target_model
  vllm.v1.worker.gpu.spec_decode.dflash.speculator:DFlashSpeculator.propose: self, input_batch,
    attn_metadata, slot_mappings, last_hidden_states, aux_hidden_states, num_sampled, num_rejected,
    last_sampled, next_prefill_tokens, temperature, seeds, dp_sync_state=None, dummy_run=False,
    skip_attn_for_dummy_run=False, mm_inputs=None, is_profile=False, num_speculative_tokens=None
  vllm.v1.worker.gpu.spec_decode.dflash.speculator:prepare_dflash_inputs: input_buffers, query_slot_mapping,
    context_positions, context_slot_mapping, sample_indices, sample_pos, sample_idx_mapping,
    temperature, seeds, input_batch, num_sampled, num_rejected, last_sampled, next_prefill_tokens,
    input_temperature, input_seeds, block_table, block_size, block_stride, cp_rank, cp_size,
    cp_interleave, parallel_drafting_token_id, num_query_per_req, num_speculative_steps, max_num_reqs,
    max_num_tokens, max_model_len, sample_from_anchor=False, num_reqs_override=None
  vllm.v1.worker.gpu.spec_decode.dflash2.speculator:DFlash2Speculator.__init__: self, vllm_config,
    device
  vllm.v1.worker.gpu.spec_decode.dspark.speculator:DSparkSpeculator.__init__: self, vllm_config,
    device
  vllm.v1.worker.gpu.spec_decode.dspark.speculator:DSparkSpeculator._sample_sequential: self,
    num_reqs, head_hidden
  vllm.v1.worker.gpu.spec_decode.dspark.speculator:DSparkSpeculator.load_model: self, target_model
  vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler.__init__: self, sampler,
    spec_config, device, *, watermark_key=None
  vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler._verify: self, logits, draft_logits,
    draft_sampled, pos, cu_num_logits, idx_mapping, idx_mapping_np, expanded_idx_mapping, expanded_local_pos,
    seq_lens_upper_bound_np
  vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils:rejection_sample: target_logits, draft_logits_cache,
    draft_sampled, cu_num_logits, pos, idx_mapping, expanded_idx_mapping, expanded_local_pos,
    temperature, seed, num_speculative_steps, synthetic_conditional_rates=None, use_fp64=False,
    use_block_verification=False, contexts=None, watermarking=None, watermarking_skip_mask=None,
    watermark_key=None, fly_window_size=0, fly_entropy_threshold=0.3, fly_entropy_top_k=3, skip_masked_vocab_blocks=False,
    draft_temperature=None
  vllm.v1.worker.gpu.spec_decode.speculator:BaseSpeculator.add_request: self, req_index, new_req_data
  vllm.v1.worker.gpu.spec_decode.speculator:BaseSpeculator.capture: self
  vllm.v1.worker.gpu.spec_decode.speculator:BaseSpeculator.init_cudagraph_manager: self, cudagraph_mode
  vllm.v1.worker.gpu.spec_decode.speculator:BaseSpeculator.on_requests_finished: self, finished_req_ids
  vllm.v1.worker.gpu.spec_decode.speculator:BaseSpeculator.propose: self, input_batch, attn_metadata,
    slot_mappings, last_hidden_states, aux_hidden_states, num_sampled, num_rejected, last_sampled,
    next_prefill_tokens, temperature, seeds, dp_sync_state=None, dummy_run=False, skip_attn_for_dummy_run=False,
    mm_inputs=None, is_profile=False, num_speculative_tokens=None
  vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator.__init__: self, vllm_config,
    device
  vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator._build_drafter_attn_metadata: self,
    input_batch, attn_metadata, slot_mappings, cg_mode=CUDAGraphMode.NONE, for_capture=False
  vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator._build_uniform_attn_metadata: self,
    batch_desc, num_reqs, num_query_per_req, seq_lens_cpu_upper_bound, step, causal=True, dcp_local_seq_lens=None
  vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator.compute_draft_logits: self,
    hidden_states, spec_step_idx
  vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator.load_model: self, target_model
  vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator.sample_draft: self, hidden_states,
    sample_src_positions, idx_mapping, temperature, seeds, draft_step, draft_logits, spec_step_idx=0,
    num_steps=1
  vllm.v1.worker.gpu.spec_decode.speculator_config:DraftModelSpeculatorConfig.draft_hf_overrides: cls,
    spec
  vllm.v1.worker.gpu.spec_decode.speculator_config:SpeculatorConfig.default_model: cls, spec
  vllm.v1.worker.gpu.spec_decode.speculator_config:SpeculatorConfig.num_lookahead_tokens: self
  vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator:StandaloneARSpeculator.__init__: self,
    vllm_config, device
  vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator:StandaloneARSpeculator.init_cudagraph_manager: self,
    cudagraph_mode
  vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator:TargetDependentARSpeculator.__init__: self,
    vllm_config, device
  vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator:TargetDependentARSpeculator._prefill: self,
    num_reqs, num_tokens, attn_metadata, slot_mappings, num_tokens_across_dp, cudagraph_runtime_mode=CUDAGraphMode.NONE,
    mm_inputs=None, skip_sample=False
  vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator:TargetDependentARSpeculator._prepare_decode_inputs: self,
    input_batch, num_rejected, num_reqs, skip_attn, batch_desc
  vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator:TargetDependentARSpeculator.init_cudagraph_manager: self,
    cudagraph_mode
  vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator:TargetDependentARSpeculator.load_model: self,
    target_model
  vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator:TargetDependentARSpeculator.propose: self,
    input_batch, attn_metadata, slot_mappings, last_hidden_states, aux_hidden_states, num_sampled,
    num_rejected, last_sampled, next_prefill_tokens, temperature, seeds, dp_sync_state=None,
    dummy_run=False, skip_attn_for_dummy_run=False, mm_inputs=None, is_profile=False, num_speculative_tokens=None
  vllm.v1.worker.gpu.structured_outputs:_apply_grammar_bitmask_kernel: logits_ptr, logits_stride,
    logits_indices_ptr, cu_num_logits_ptr, bitmask_ptr, bitmask_stride, vocab_size, MASK_STRIDE,
    BLOCK_SIZE
  vllm.v1.worker.gpu_worker:Worker.__init__: self, vllm_config, local_rank, rank, distributed_init_method,
    is_driver_worker=False
  vllm.v1.worker.gpu_worker:Worker._make_model_runner: self
  vllm.v1.worker.gpu_worker:Worker._maybe_activate_jit_monitor: self
  vllm.v1.worker.gpu_worker:Worker._maybe_get_memory_pool_context: self, tag
  vllm.v1.worker.gpu_worker:Worker._validate_profiler_config: self
  vllm.v1.worker.gpu_worker:Worker.compile_or_warm_up_model: self
  vllm.v1.worker.gpu_worker:Worker.determine_available_memory: self
  vllm.v1.worker.gpu_worker:Worker.execute_model: self, scheduler_output
  vllm.v1.worker.gpu_worker:Worker.finish_weight_update: self
  vllm.v1.worker.gpu_worker:Worker.init_device: self
  vllm.v1.worker.gpu_worker:Worker.initialize_from_config: self, kv_cache_config
  vllm.v1.worker.gpu_worker:Worker.load_model: self, *, load_dummy_weights=False
  vllm.v1.worker.gpu_worker:Worker.reload_weights: self, weights_iterator=None, weights_path=None,
    is_checkpoint_format=True
  vllm.v1.worker.gpu_worker:Worker.sleep: self, level=1
  vllm.v1.worker.gpu_worker:Worker.wake_up: self, tags=None
  vllm.v1.worker.mamba_utils:postprocess_mamba_fused_kernel: num_accepted_tokens_ptr, mamba_state_idx_ptr,
    num_scheduled_tokens_ptr, num_computed_tokens_ptr, num_draft_tokens_ptr, block_table_ptrs_ptr,
    block_table_stride_req, state_base_addrs_ptr, state_block_strides_ptr, state_elem_sizes_ptr,
    state_inner_sizes_ptr, state_conv_widths_ptr, state_group_indices_ptr, state_dim_row_count_ptr,
    state_dim_row_stride_ptr, num_accepted_tokens_out_ptr, idx_mapping_ptr, num_reqs, block_size,
    COPY_BLOCK_SIZE, CONV_STATE_DIM_FIRST, HAS_IDX_MAPPING=False, PRECOMPUTED_NEW_COMPUTED=False,
    SKIP_TEMPORAL_STATE_COPY=False, TEMPORAL_TILES=1
  vllm.v1.worker.mamba_utils:preprocess_mamba_align_fused_kernel: idx_mapping_ptr, state_idx_ptr,
    num_computed_tokens_ptr, query_start_loc_ptr, num_accepted_tokens_ptr, src_col_ptr, src_off_ptr,
    num_reqs, BLOCK_SIZE, MAMBA_BLOCK_SIZE, HAS_IDX_MAPPING=True
uses:
  vllm.v1.worker.gpu.async_utils:AsyncOutput.get_output: get_ep_all2all_manager mask.cpu raise_if_nan_logits
    self._has_fault.item self.copy_event.synchronize self.logprobs_tensors.tolists self.model_runner_output.aux_dropped_objects
    self.model_runner_output.aux_output_connector_output self.model_runner_output.logprobs self.model_runner_output.num_drafted_tokens_per_req
    self.model_runner_output.num_nans_in_logits self.model_runner_output.num_verified_tokens_per_req
    self.model_runner_output.prompt_logprobs_dict self.model_runner_output.prompt_token_id_logprobs_dict
    self.model_runner_output.req_ids self.model_runner_output.sampled_token_ids self.model_runner_output.sampling_masks
    self.num_drafted_tokens_per_req_np.tolist self.num_nans.tolist self.num_sampled_tokens_np.tolist
    self.num_verified_tokens_per_req_np.tolist self.pending_aux_output.process_output self.pending_aux_output.take_dropped_objects
    self.prompt_logprobs_dict self.prompt_token_id_logprobs_dict self.sampled_token_ids.tolist
    self.sampling_mask_tensors.tolists self.take_kv_transfer_results
  vllm.v1.worker.gpu.model_runner:GPUModelRunner.execute_model: BatchDescriptor ExecuteModelState
    InputBatch.make_dummy batch_req_state._replace build_slot_mappings_by_layer cdiv dispatch_cg_and_sync_dp
    get_num_active_loras_for_dispatch input_batch.input_ids.random_ make_cudagraph_stats np.diff
    prepare_dcp_local_seq_lens requires_raw_input_tokens scheduler_output.aux_output_connector_metadata
    scheduler_output.encoder_input_updates.items scheduler_output.finished_req_ids scheduler_output.num_scheduled_tokens.keys
    scheduler_output.num_scheduled_tokens.values scheduler_output.num_spec_tokens_to_schedule
    scheduler_output.scheduled_encoder_inputs scheduler_output.skip_drafts scheduler_output.total_num_scheduled_tokens
    self._merge_ec_connector_no_forward self._set_active_loras self.adaptive_verification.refill_draft_budget
    self.add_requests self.attn_groups self.aux_output_connector.begin_step self.block_tables.apply_staged_writes
    self.cp_interleave self.cudagraph_manager.run_fullgraph self.cudagraph_manager.run_pw_graph
    self.dcp_rank self.dcp_size self.decode_query_len self.dp_rank self.dp_size self.draft_tokens_handler.begin_step
    self.ec_connector.maybe_get_output self.encoder_cache.update_encoder_inputs self.eplb.prepare_forward
    self.execute_model_state self.extensible_kv_cache.num_committed_blocks self.finish_requests
    self.free_states self.gather_batch_req_state self.input_buffers self.intermediate_tensors
    self.is_encoder_decoder self.is_first_pp_rank self.is_last_pp_rank self.kv_cache_config.num_blocks
    self.kv_cache_config.num_blocks_per_group self.kv_connector.add_kv_checksums self.kv_connector.finish_forward
    self.kv_connector.handle_preemptions self.kv_connector.no_forward self.kv_connector.pre_forward
    self.lora_config self.lora_manager self.lora_state.make_lora_inputs self.max_model_len self.max_num_reqs
    self.model self.model_config self.model_state.dummy_inputs_embeds self.model_state.prepare_attn
    self.model_state.prepare_inputs self.model_state.prepare_inputs_embeds self.model_state.preprocess_state
    self.observability_config.cudagraph_metrics self.parallel_config self.pcp_manager.get_num_tokens_for_dispatch
    self.pcp_manager.input_buffers self.pcp_manager.prepare_inputs_for_capture_or_profile self.pp_handler.add_upstream_aux_hidden_states
    self.pp_handler.prepare_intermediate_tensors self.pp_handler.relay_aux_hidden_states self.pp_handler.send_positions
    self.prepare_attn self.prepare_dummy_attn self.prepare_inputs self.req_states.num_computed_tokens.gpu
    self.req_states.req_id_to_index self.step_timing.forward_start self.step_timing.record_batch
    self.supports_mm_inputs self.ubatch_runner.prepare self.ubatch_runner.run self.update_pp_decode_requests
    self.update_requests self.use_aux_hidden_state_outputs self.uses_inputs_embeds self.vllm_config
    self.vocab_size set_active_mm_loras set_dummy_context set_forward_context
  vllm.v1.worker.gpu.model_runner:GPUModelRunner.postprocess_sampled: post_update self.is_last_pp_rank
    self.model_state.postprocess_state self.req_states.all_token_ids.gpu self.req_states.draft_tokens
    self.req_states.last_sampled_tokens self.req_states.num_computed_tokens.gpu self.req_states.total_len.gpu
    self.sampler.penalties_state.output_bin_counts
  vllm.v1.worker.gpu.model_runner:GPUModelRunner.prepare_attn: self.block_tables.compute_slot_mappings
    self.block_tables.gather_block_tables self.pcp_manager.prepare_attn self.req_states.num_computed_tokens.gpu
  vllm.v1.worker.gpu.model_runner:GPUModelRunner.sample: all_to_all_vocab_shards gather_sampler_output
    logits.index_fill_ self.batch_sharder.shard_sampler_inputs self.device self.masked_token_ids
    self.model.compute_logits_local self.model_state.compute_sample_logits self.rejection_sampler
    self.sampler.compute_nans self.sampler.get_logprobs_dims self.speculator.draft_logits self.structured_outputs_worker.apply_grammar_bitmask
    self.vocab_size
  vllm.v1.worker.gpu.model_runner:GPUModelRunner.sample_tokens: AsyncOutput ModelRunnerOutput.with_ec_conn_output
    ModelRunnerOutput.with_kv_conn_output_only async_output.wait_for_stream get_drafter_hidden_states
    self._get_num_drafted_and_verified self.adaptive_verification.record_confidences self.aux_output_connector.prepare_output
    self.check_ep_fault self.draft_context self.draft_tokens_handler.set_draft_tokens self.execute_model_state.attn_metadata
    self.execute_model_state.aux_hidden_states self.execute_model_state.cudagraph_stats self.execute_model_state.dp_sync_state
    self.execute_model_state.ec_connector_output self.execute_model_state.finished_req_ids self.execute_model_state.hidden_states
    self.execute_model_state.input_batch self.execute_model_state.num_spec_tokens_to_schedule
    self.execute_model_state.slot_mappings_by_layer self.is_last_pp_rank self.kv_connector.add_kv_checksums
    self.kv_connector.finalize_step self.kv_connector.post_forward self.kv_connector.requires_step_completion
    self.kv_connector.transfer_results_taker self.main_stream self.model.compute_logits self.model_state.gather_mm_embeddings
    self.model_state.postprocess_state self.model_state.supports_mm_inputs self.num_speculative_steps
    self.output_copy_stream self.pcp_manager.global_batch self.pcp_manager.restore_for_sampling
    self.pcp_manager.sync_drafts self.postprocess_num_computed_tokens self.postprocess_sampled
    self.pp_handler.broadcast self.pp_handler.broadcast_drafts self.pp_handler.receive self.prompt_logprobs_worker.compute_prompt_logprobs
    self.prompt_logprobs_worker.compute_prompt_token_id_logprobs self.req_states.all_token_ids.gpu
    self.req_states.draft_tokens self.req_states.last_sampled_tokens self.req_states.next_prefill_tokens
    self.req_states.num_computed_tokens.gpu self.req_states.prompt_len.np self.sample self.sampler.sampling_states.draft_temperature.gpu
    self.sampler.sampling_states.seeds.gpu self.speculator.draft_logits self.speculator.draft_token_confidence_probs
    self.speculator.prepare_propose self.speculator.propose self.speculator.supports_mm_inputs
  vllm.v1.worker.gpu.sample.sampler:Sampler.apply_sampling_params: LogitsContext np.any processor.apply
    self.logits_processors self.logprobs_mode self.needs_logits_processing self.sampling_states.apply_min_p
    self.sampling_states.apply_temperature self.sampling_states.apply_top_k_top_p self.thinking_budget_state.apply
    torch.empty_like
  vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler._verify: np.any rejection_sample
    self._watermarking_kwargs self.fly_entropy_threshold self.fly_entropy_top_k self.fly_window_size
    self.num_speculative_steps self.sampler.apply_sampling_params self.sampler.may_mask_logits
    self.sampler.sampling_states.draft_temperature.gpu self.sampler.sampling_states.seeds.gpu
    self.sampler.sampling_states.temperature.gpu self.sampler.trace_replay_state.apply_trace_to_verified
    self.sampler.use_fp64_gumbel self.synthetic_conditional_rates self.use_block_verification
fields:
  vllm.v1.core.sched.output:SchedulerOutput: aux_output_connector_metadata ec_connector_metadata
    encoder_cache_epoch encoder_cache_events encoder_input_updates finished_req_ids free_encoder_mm_hashes
    has_pending_kv_transfers has_structured_output_requests has_structured_output_spec_decode
    has_sync_kv_loads iteration_details kv_cache_block_copies kv_checksum_scheduled kv_checksums_to_send
    kv_connector_block_state kv_connector_metadata mamba_prefill_checkpoints new_block_ids_to_zero
    num_scheduled_tokens num_spec_tokens_to_schedule pending_structured_output_tokens preempted_req_ids
    scheduled_cached_reqs scheduled_encoder_inputs scheduled_new_reqs scheduled_spec_decode_tokens
    skip_drafts total_num_scheduled_tokens
  vllm.v1.outputs:ModelRunnerOutput: aux_dropped_objects aux_output_connector_output cudagraph_stats
    ec_connector_output iteration_records kv_connector_output logprobs num_drafted_tokens_per_req
    num_nans_in_logits num_verified_tokens_per_req pooler_output prompt_logprobs_dict prompt_token_id_logprobs_dict
    req_ids sampled_token_ids sampling_masks
  vllm.v1.worker.replayssm_utils:ReplaySSMModelContext: active_request_indices block_table_ptrs
    block_table_strides block_tables dst_slots dst_slots_ptrs layer_offsets logical_window mamba_block_size
    materialize materialize_prefixes max_num_reqs mixers num_layers plan_flush_count plan_ring_start
    ring_buffer_len src_slots src_slots_ptrs tracker_ptrs tracker_slot_strides
  vllm.v1.worker.gpu.input_batch:InputBatch: cu_num_logits cu_num_logits_np dcp_local_seq_lens
    decode_graph_eligible expanded_idx_mapping expanded_local_pos fast_prefill has_prefill has_structured_output_reqs
    idx_mapping idx_mapping_np input_ids is_padding is_prefilling_np logits_indices mamba_prefill_checkpoints
    max_query_len max_seq_len_np num_admitted_draft_tokens num_computed_prefill_tokens_np num_computed_tokens_np
    num_draft_tokens num_draft_tokens_per_req num_reqs num_reqs_after_padding num_scheduled_tokens
    num_tokens num_tokens_after_padding pcp positions prefill_len_np prefill_runs_as_decode_np
    prompt_lens query_start_loc query_start_loc_np req_ids seq_lens seq_lens_cpu_upper_bound
  vllm.v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState: _is_prefilling_gpu _mamba_ctx
    _mamba_num_accepted_tokens_batch _mamba_src_col_gpu _mamba_src_off_gpu _mamba_state_copy_funcs
    _mamba_state_idx_gpu _replayssm_query_start_loc _use_replayssm_trackers cache_config num_accepted_tokens_gpu
    num_speculative_tokens prefix_caching recoverssm
  vllm.v1.worker.gpu.sample.bad_words:BadWordsState: bad_word_offsets bad_word_token_ids num_bad_words
    req_states
  vllm.v1.worker.gpu.sample.logit_bias:LogitBiasState: allowed_token_ids logit_bias logit_bias_token_ids
    min_lens num_allowed_token_ids num_logit_bias num_stop_token_ids prompt_len_np restore_when_all_masked
    stop_token_ids use_logit_bias
  vllm.v1.worker.gpu.sample.penalties:PenaltiesState: _new_penalties_reqs device frequency_penalty
    output_bin_counts presence_penalty prompt_bin_mask repetition_penalty req_states use_penalty
  vllm.v1.worker.gpu.sample.sampler:Sampler: compute_nans logits_processors logprob_token_ids_state
    logprobs_mode may_mask_logits needs_logits_processing num_speculative_tokens penalties_state
    req_states return_sampling_mask sampling_states thinking_budget_state trace_replay_state
    use_flashinfer use_fp64_gumbel use_xpu_sampler
  vllm.v1.worker.gpu.sample.states:SamplingStates: draft_temperature draft_temperature_scale
    max_num_reqs min_p num_logprobs seeds seeds_set temperature top_k top_p vocab_size
  vllm.v1.worker.gpu.sample.thinking_budget:ThinkingBudgetState: _budget_dirty _reset_reqs cached_last_end
    cached_last_start cached_scan_pos device enabled max_num_reqs natural_reasoning_end_token_ids
    reasoning_end_token_ids reasoning_start_token_ids req_states thinking_token_budget use_thinking_budget
  vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler: enable_adaptive_verification
    fly_entropy_threshold fly_entropy_top_k fly_window_size num_speculative_steps sampler synthetic_conditional_rates
    use_block_verification watermark_key
  vllm.v1.worker.gpu.states:RequestState: all_token_ids device draft_tokens free_indices index_to_req_id
    last_sampled_tokens max_model_len max_num_batched_tokens max_num_reqs max_seq_len next_prefill_tokens
    num_computed_prefill_tokens num_computed_tokens num_computed_tokens_np num_speculative_steps
    prefill_len prompt_len req_id_to_index total_len vocab_size
