"""What keeps an engine, or a request, out of the round graph. Each answer is a reason."""

from collections.abc import Iterator

import numpy as np
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.utils import groups_with_metadata_builders

from vllm_accel.backends.base import DeviceBackend
from vllm_accel.worker.v2.spec_decode.speculator import AccelSpeculator

# Logit bias, penalties and bad words. Any further processor is the user's own.
NUM_BUILT_IN_PROCESSORS = 3


def engine_obstacle(runner: GPUModelRunner, backend: DeviceBackend) -> str | None:
    return next((reason for reason, holds in _engine_checks(runner, backend) if holds), None)


def _engine_checks(runner: GPUModelRunner, backend: DeviceBackend) -> Iterator[tuple[str, bool]]:
    """Each feature here does host work in every step. A check may rely on those before it."""
    config, model, cache = runner.vllm_config, runner.model_config, runner.cache_config
    yield "pooling model", runner.is_pooling_model
    yield "pipeline parallelism", runner.use_pp
    yield "data parallelism", runner.dp_size > 1
    yield "context parallelism", runner.use_dcp or runner.pcp_manager is not None
    yield "micro-batching", runner.ubatch_runner is not None
    yield "expert load balancing", runner.parallel_config.enable_eplb
    yield "batch-sharded sampling", runner.batch_sharder is not None
    yield "LoRA", runner.lora_config is not None
    yield "KV connector", config.kv_transfer_config is not None
    yield "encoder cache connector", config.ec_transfer_config is not None
    yield "auxiliary outputs", config.aux_output_config.enabled
    yield "adaptive verification", runner.adaptive_verification is not None
    yield "KV-sharing fast prefill", runner.fast_prefill is not None
    yield "recurrent state replay", cache.use_replayssm or cache.use_kda_recoverssm
    yield "per-request attention masks", model.is_mm_prefix_lm or model.rswa_window is not None
    state = type(runner.model_state)
    yield f"model state {state.__name__}", state not in (DefaultModelState, MambaHybridModelState)

    sampler = runner.sampler
    yield f"sampler {type(sampler).__name__}", type(sampler) is not Sampler
    yield "custom logits processors", len(sampler.logits_processors) > NUM_BUILT_IN_PROCESSORS
    yield "trace replay", sampler.trace_replay_state is not None
    yield "sampling masks", sampler.return_sampling_mask
    yield "NaN counting", sampler.compute_nans

    yield "no full decode graphs for the target", not runner.cudagraph_manager.decode_shapes()
    groups = list(runner.attn_groups)
    if (speculator := runner.speculator) is not None:
        yield f"speculator {type(speculator).__name__}", not isinstance(speculator, AccelSpeculator)
        yield "no full graphs for the drafter", not speculator.prefill_cudagraph_manager.graphs
        groups += speculator.attn_groups
    supported = backend.round_attention_builders()
    for row in groups:
        for group in groups_with_metadata_builders(row):
            builder = type(group.get_metadata_builder())
            yield f"attention backend {group.backend.get_name()}", builder not in supported


def sampling_obstacle(sampler: Sampler, slots: np.ndarray) -> str | None:
    """The first setting of the requests in `slots` that needs vLLM's whole sampler."""
    if sampler.get_logprobs_dims(slots) is not None:
        return "logprobs"
    if not sampler.may_mask_logits[slots].any():
        return None
    logit_bias, penalties, bad_words = sampler.logits_processors
    thinking = sampler.thinking_budget_state
    if penalties.use_penalty[slots].any():
        return "penalties"
    if logit_bias.use_logit_bias[slots].any():
        return "logit_bias, allowed_token_ids or min_tokens"
    if bad_words.num_bad_words.np[slots].any():
        return "bad_words"
    if thinking.enabled and thinking.use_thinking_budget[slots].any():
        return "thinking_token_budget"
    if sampler.sampling_states.min_p.np[slots].any():
        return "min_p"
    return None
