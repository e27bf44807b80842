"""Every vLLM method that we override, with the parameters that we rely on."""

import inspect

import pytest

from vllm_accel.backends.npu.communicator import NpuCommunicator
from vllm_accel.compilation.manager import RoleGraphManager
from vllm_accel.drafters.lean.layers import LeanLinearMethod
from vllm_accel.platform.base import AccelPlatform
from vllm_accel.round.capture import StageGraphManager
from vllm_accel.round.matching import MatchingSampler
from vllm_accel.round.output import RoundOutput
from vllm_accel.scheduling.salts import SaltScheduler
from vllm_accel.scheduling.scheduler import AutoDepthScheduler, TreeScheduler
from vllm_accel.scheduling.short_prompts import ShortPromptScheduler
from vllm_accel.worker.v2.managers import TargetGraphManager
from vllm_accel.worker.v2.model_runner import AccelModelRunner
from vllm_accel.worker.v2.spec_decode.block.speculator import (
    AccelDFlashSpeculator,
    AccelDSparkSpeculator,
)
from vllm_accel.worker.v2.spec_decode.draft_model import DraftModelOnHostLengths
from vllm_accel.worker.v2.spec_decode.lookup import LookupSpeculator
from vllm_accel.worker.v2.spec_decode.speculator import AccelSpeculator
from vllm_accel.worker.v2.worker import AccelWorker

# Leading parameters, after self. A rename in vLLM would silently orphan an override.
OVERRIDES = {
    AccelPlatform: {
        "pre_register_and_update": "parser",
        "apply_config_platform_defaults": "vllm_config",
        "check_and_update_config": "vllm_config",
    },
    AccelModelRunner: {
        "load_model": "load_dummy_weights args model",
        "initialize_kv_cache": "kv_cache_config is_profiling kv_cache_allocation_context "
        "extensible",
        "capture_model": "profile_only",
        "execute_model": "scheduler_output intermediate_tensors dummy_run "
        "skip_attn_for_dummy_run is_profile context_len valid_dummy_state_slots randomize_inputs",
        "sample_tokens": "grammar_output",
        "add_requests": "scheduler_output",
        "finish_requests": "scheduler_output",
        "prepare_inputs": "scheduler_output batch_req_state batch_desc num_active_loras",
        "prepare_dummy_attn": "input_batch",
        "sample": "hidden_states input_batch grammar_output",
        "on_target_weights_replaced": "",
        "update_max_model_len": "max_model_len",
        "shutdown": "",
    },
    AccelWorker: {
        "_validate_profiler_config": "",
        "init_device": "",
        "_maybe_get_memory_pool_context": "tag",
        "_make_model_runner": "",
        "determine_available_memory": "",
        "initialize_from_config": "kv_cache_config",
        "compile_or_warm_up_model": "",
        "_maybe_activate_jit_monitor": "",
        "finish_weight_update": "",
        "load_model": "load_dummy_weights",
        "sleep": "level",
        "wake_up": "tags",
    },
    RoleGraphManager: {
        "capture": "create_forward_fn progress_bar_desc stream",
        "run_fullgraph": "desc",
    },
    TargetGraphManager: {
        "capture": "model model_state input_buffers intermediate_tensors block_tables attn_groups "
        "kv_cache_config pcp_manager use_aux_hidden_state_outputs lora_capture_hook "
        "progress_bar_desc"
    },
    StageGraphManager: {"_init_candidates": ""},
    AccelSpeculator: {
        "capture": "",
        "add_request": "req_index new_req_data",
        "propose": (
            "input_batch attn_metadata slot_mappings last_hidden_states aux_hidden_states "
            "num_sampled num_rejected last_sampled next_prefill_tokens temperature seeds "
            "dp_sync_state dummy_run skip_attn_for_dummy_run mm_inputs is_profile "
            "num_speculative_tokens"
        ),
        "_prefill": "num_reqs num_tokens attn_metadata slot_mappings num_tokens_across_dp "
        "cudagraph_runtime_mode mm_inputs skip_sample",
        "init_cudagraph_manager": "cudagraph_mode",
        "_build_drafter_attn_metadata": "input_batch attn_metadata slot_mappings cg_mode",
        "_prepare_decode_inputs": "input_batch num_rejected num_reqs skip_attn batch_desc",
        "_build_uniform_attn_metadata": (
            "batch_desc num_reqs num_query_per_req seq_lens_cpu_upper_bound step causal "
            "dcp_local_seq_lens"
        ),
        "load_model": "target_model",
        "on_prefill_begin": "num_reqs",
        "compute_draft_logits": "hidden_states spec_step_idx",
        "sample_draft": "hidden_states sample_src_positions idx_mapping temperature seeds "
        "draft_step draft_logits spec_step_idx num_steps",
        "_run_fused_multi_step_decode": "num_reqs skip_attn batch_desc num_tokens_across_dp "
        "seq_lens_cpu_upper_bound num_speculative_steps",
        "_fused_multi_step_decode": (
            "num_reqs num_tokens_padded attn_metadata slot_mappings num_tokens_across_dp "
            "cudagraph_runtime_mode num_speculative_steps"
        ),
    },
    MatchingSampler: {
        "_verify": (
            "logits draft_logits draft_sampled pos cu_num_logits idx_mapping idx_mapping_np "
            "expanded_idx_mapping expanded_local_pos seq_lens_upper_bound_np"
        )
    },
    NpuCommunicator: {
        "all_reduce": "input_",
        "all_gather": "input_ dim",
        "all_gatherv": "input_ dim sizes",
        "reduce_scatterv": "input_ dim sizes",
    },
    AccelDSparkSpeculator: {"_sample_sequential": "num_reqs head_hidden"},
    ShortPromptScheduler: {"_update_after_schedule": "scheduler_output"},
    SaltScheduler: {"schedule": "throttle_prefills"},
    LeanLinearMethod: {"apply": "layer x bias"},
    TreeScheduler: {"schedule": "throttle_prefills"},
    AutoDepthScheduler: {
        "schedule": "throttle_prefills",
        "update_from_output": "scheduler_output model_runner_output",
    },
    RoundOutput: {"get_output": "", "get_kv_connector_output": ""},
}
# These repeat some of the Eagle speculator's overrides.
for ours, shared, own in (
    (LookupSpeculator, "add_request propose init_cudagraph_manager", {"capture": ""}),
    (
        DraftModelOnHostLengths,
        "init_cudagraph_manager _build_uniform_attn_metadata",
        {"capture": ""},
    ),
    (
        AccelDFlashSpeculator,
        "add_request propose init_cudagraph_manager _build_uniform_attn_metadata load_model "
        "sample_draft",
        {
            "capture": "",
            "_num_graph_context_tokens": "num_reqs",
            "_prepare_graph_replay": "input_batch num_graph_reqs last_hidden_states "
            "aux_hidden_states num_rejected dummy_run",
            "_generate_draft": "num_reqs num_tokens_padded attn_metadata slot_mappings "
            "num_tokens_across_dp cudagraph_runtime_mode",
        },
    ),
):
    OVERRIDES[ours] = {name: OVERRIDES[AccelSpeculator][name] for name in shared.split()} | own


def stock_base(ours):
    return next(base for base in ours.__mro__ if base.__module__.startswith("vllm."))


@pytest.mark.parametrize("ours", OVERRIDES, ids=lambda ours: ours.__name__)
def test_the_table_lists_every_override(ours):
    overridden = {
        name
        for name in vars(ours)
        if not name.startswith("__") and callable(getattr(stock_base(ours), name, None))
    }
    assert overridden == set(OVERRIDES[ours])


@pytest.mark.parametrize(
    ("ours", "method"), [(ours, method) for ours in OVERRIDES for method in OVERRIDES[ours]]
)
def test_vllm_has_the_parameters_we_rely_on(ours, method):
    expected = OVERRIDES[ours][method].split()
    parameters = inspect.signature(getattr(stock_base(ours), method)).parameters
    assert [name for name in parameters if name != "self"][: len(expected)] == expected


def test_our_scheduler_takes_every_argument_of_vllms():
    assert inspect.signature(TreeScheduler) == inspect.signature(stock_base(TreeScheduler))
