"""The fast path takes the place of most of vLLM's step, so it must know all that a step calls.

When this fails, vLLM has gained or lost per-step work. Do that work in the round, or keep the
feature off the fast path in `config/gains.py`, and then list the call here.
"""

import ast
import inspect
import re

import pytest
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.spec_decode.utils import DraftTokensHandler

from vllm_accel.round.batch import changes_requests

CALLS = {
    "vLLM still makes these, before it returns for want of tokens": """
        draft_tokens_handler.begin_step update_pp_decode_requests finish_requests free_states
        add_requests update_requests encoder_cache.update_encoder_inputs
        block_tables.apply_staged_writes kv_connector.no_forward _merge_ec_connector_no_forward""",
    "the round makes these, or does their work in its own kernels": """
        gather_batch_req_state prepare_inputs prepare_attn model_state.preprocess_state
        lora_state.make_lora_inputs _set_active_loras model_state.prepare_attn
        model_state.prepare_inputs_embeds model_state.prepare_inputs cudagraph_manager.run_fullgraph
        kv_connector.pre_forward kv_connector.finish_forward kv_connector.post_forward
        kv_connector.transfer_results_taker kv_connector.finalize_step sample
        _get_num_drafted_and_verified postprocess_sampled draft_context speculator.propose
        draft_tokens_handler.set_draft_tokens kv_connector.handle_preemptions
        kv_connector.add_kv_checksums""",
    "these serve prompts, dummy runs, or passes with no full graph": """
        prepare_dummy_attn model_state.dummy_inputs_embeds model cudagraph_manager.run_pw_graph
        prompt_logprobs_worker.compute_prompt_logprobs model_state.gather_mm_embeddings
        prompt_logprobs_worker.compute_prompt_token_id_logprobs
        kv_cache_config.num_blocks_per_group""",
    "these serve features that keep an engine off the fast path": """
        aux_output_connector.begin_step aux_output_connector.prepare_output
        ec_connector.maybe_get_output eplb.prepare_forward ubatch_runner.prepare ubatch_runner.run
        pcp_manager.get_num_tokens_for_dispatch pcp_manager.prepare_inputs_for_capture_or_profile
        pcp_manager.restore_for_sampling pcp_manager.sync_drafts
        pp_handler.add_upstream_aux_hidden_states pp_handler.prepare_intermediate_tensors
        pp_handler.receive adaptive_verification.refill_draft_budget
        pp_handler.relay_aux_hidden_states pp_handler.send_positions pp_handler.broadcast
        pp_handler.broadcast_drafts postprocess_num_computed_tokens model_state.postprocess_state
        step_timing.forward_start step_timing.record_batch adaptive_verification.record_confidences
        speculator.prepare_propose""",
}


def steps():
    module = ast.parse(inspect.getsource(model_runner))
    functions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    return [node for node in functions if node.name in ("execute_model", "sample_tokens")]


def test_a_step_makes_no_call_that_the_round_does_not_know():
    nodes = (node for step in steps() for node in ast.walk(step) if isinstance(node, ast.Call))
    called = {ast.unparse(node.func) for node in nodes}
    found = {name.removeprefix("self.") for name in called if name.startswith("self.")}
    assert found == set(" ".join(CALLS.values()).split())


def test_a_step_has_no_decorator_that_the_round_does_not_know():
    decorators = {ast.unparse(node) for step in steps() for node in step.decorator_list}
    assert decorators == {"torch.inference_mode()", "step_eplb_after()"}


def fields_that_the_bookkeeping_reads():
    runner = model_runner.GPUModelRunner
    parts = (
        runner.finish_requests,
        runner.free_states,
        runner.add_requests,
        runner.update_requests,
    )
    source = inspect.getsource(runner.execute_model).partition("kv_connector.no_forward")[0]
    source += "".join(map(inspect.getsource, (*parts, DraftTokensHandler.begin_step)))
    # A round with a grammar always does the bookkeeping, and auxiliary outputs allow no round.
    return set(re.findall(r"scheduler_output\.(\w+)", source)) - {
        *("has_structured_output_spec_decode", "scheduled_spec_decode_tokens"),
        *("aux_output_connector_metadata", "total_num_scheduled_tokens"),
    }


@pytest.mark.parametrize("name", sorted(fields_that_the_bookkeeping_reads()))
def test_a_round_skips_the_bookkeeping_only_if_it_has_nothing_to_record(name):
    step = SchedulerOutput.make_empty()
    assert not changes_requests(step)
    if name == "scheduled_cached_reqs":
        step.scheduled_cached_reqs.new_block_ids = [None, ([7],)]
    else:
        setattr(step, name, ["something"])
    assert changes_requests(step)


@pytest.mark.parametrize(
    ("method", "calls"),
    [
        ("postprocess_sampled", {"post_update", "self.model_state.postprocess_state"}),
        ("draft_context", {"use_workspace_lane", "single_pp_stage"}),
    ],
)
def test_the_stages_do_all_that_these_methods_of_the_runner_do(method, calls):
    body = inspect.getsource(getattr(model_runner.GPUModelRunner, method)).partition(
        f"def {method}("
    )[2]
    assert set(re.findall(r"([\w.]+)\(", body)) == calls
