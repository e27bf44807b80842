"""Builds the round from the parts of vLLM's model runner."""

from vllm.v1.worker.gpu.kv_connector import NO_OP_KV_CONNECTOR
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_accel.round.buffers import RoundBuffers
from vllm_accel.round.capture import RoundGraphs
from vllm_accel.round.eager_sampler import EagerSampling
from vllm_accel.round.hooks import RoundHook
from vllm_accel.round.inputs import InputStage
from vllm_accel.round.planner import BatchPlanner
from vllm_accel.round.processors import LogitsProcessors
from vllm_accel.round.round import Round
from vllm_accel.round.settings import SamplingSettings
from vllm_accel.round.stages import DraftStage, VerifyStage
from vllm_accel.round.verify import Verifier
from vllm_accel.worker.v2.data_parallel import DataParallelHook
from vllm_accel.worker.v2.hooks import ConnectorHook, HostLengthsHook, LoraHook
from vllm_accel.worker.v2.runner_state import RunnerState


def build_round(runner: RunnerState) -> Round:
    """Call it once the target is captured, and only if nothing rules out the fast path."""
    config, target, speculator = (
        runner.vllm_config,
        runner.cudagraph_manager,
        runner.accel_speculator,
    )
    sampler, req_states, model_state = runner.sampler, runner.req_states, runner.model_state
    assert sampler is not None and isinstance(model_state, DefaultModelState)
    settings = SamplingSettings(sampler, req_states, model_state)
    buffers = RoundBuffers(target.shapes(), req_states, runner.input_buffers, settings)
    inputs = InputStage(
        model_config=config.model_config,
        req_states=req_states,
        model_state=model_state,
        block_tables=runner.block_tables,
        attn_groups=runner.attn_groups,
        kv_cache_config=runner.kv_cache_config,
        trees=runner.trees,
        buffers=buffers,
        needs_host_lengths=runner.needs_host_lengths,
    )
    verifier = Verifier(
        target=target,
        model_state=model_state,
        masked_token_ids=runner.masked_token_ids,
        sampler=sampler,
        rejection_sampler=runner.rejection_sampler,
        draft_logits=speculator.draft_logits if speculator else None,
        processors=LogitsProcessors(sampler, req_states, buffers),
        trees=runner.trees,
        buffers=buffers,
        backend=runner.context.backend,
    )
    verify = VerifyStage(
        target=target,
        verifier=verifier,
        sampler=sampler,
        req_states=req_states,
        model_state=model_state,
        trees=runner.trees,
        inputs=inputs,
        buffers=buffers,
    )
    draft = None
    if speculator is not None:
        draft = DraftStage(
            drafter=speculator.drafter(),
            workspace_lane=runner._draft_workspace_lane,
            target=target,
            target_model=runner.model,
            parallel_config=config.parallel_config,
            req_states=req_states,
            sampling_states=sampler.sampling_states,
            trees=runner.trees,
            inputs=inputs,
            buffers=buffers,
        )
    hooks = _hooks(runner, inputs)
    return Round(
        config=config,
        planner=BatchPlanner(config, req_states, sampler, target, verifier, hooks),
        graphs=RoundGraphs(
            config=config,
            device=runner.device,
            context=runner.context,
            inputs=inputs,
            target=target,
            verify=verify,
            draft=draft,
            hooks=hooks,
        ),
        eager_sampling=EagerSampling(
            target=target,
            inputs=inputs,
            verify=verify,
            buffers=buffers,
            main_stream=runner.main_stream,
            copy_stream=runner.output_copy_stream,
        ),
        hooks=hooks,
        buffers=buffers,
        draft_tokens_handler=runner.draft_tokens_handler,
        stream=runner.main_stream,
        counters=runner.counters,
    )


def _hooks(runner: RunnerState, inputs: InputStage) -> list[RoundHook]:
    hooks: list[RoundHook] = []
    if runner.lora_config is not None:
        hooks.append(LoraHook(runner))
    if runner.needs_host_lengths:
        hooks.append(HostLengthsHook(runner.lengths))
    if runner.kv_connector is not NO_OP_KV_CONNECTOR:
        drafts = runner.speculator is not None
        hooks.append(ConnectorHook(runner.kv_connector, inputs, runner.main_stream, drafts))
    if runner.dp_size > 1:
        hooks.append(DataParallelHook(runner.cudagraph_manager, runner.accel_speculator))
    return hooks
