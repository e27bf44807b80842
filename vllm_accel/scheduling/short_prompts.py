"""Keeps placeholder drafts out of a hybrid model's recurrent state.

At a fixed depth, vLLM pads a new request that has one token to compute, so that its step stays
uniform. If that token is the whole prompt, the row runs as a prefill, and the recurrent state then
holds the placeholders too. This can go when vLLM pads only requests that have a context.
"""

from vllm.v1.core.sched.output import SchedulerOutput


def remove_padding_from_prompts(step: SchedulerOutput) -> None:
    for request in step.scheduled_new_reqs:
        if not request.num_computed_tokens:
            padding = len(step.scheduled_spec_decode_tokens.pop(request.req_id, ()))
            step.num_scheduled_tokens[request.req_id] -= padding
            step.total_num_scheduled_tokens -= padding
