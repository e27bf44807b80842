"""vLLM's sampler and rejection sampler with no model, and with every option in use."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import torch
from vllm import SamplingParams
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS, StructuredOutputsParams
from vllm.utils.math_utils import cdiv
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.sample import gumbel, logprob, prompt_logprob
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.states import RequestState
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

NUM_DRAFTS = 3
PROMPT = [5, 6, 7]


def every_option():
    params = SamplingParams(
        temperature=0.7,
        top_k=40,
        top_p=0.9,
        min_p=0.05,
        seed=1,
        repetition_penalty=1.1,
        frequency_penalty=0.2,
        presence_penalty=0.3,
        logit_bias={9: 2.0},
        allowed_token_ids=[8, 9, 10],
        min_tokens=2,
        stop_token_ids=[10],
        logprobs=20,
        thinking_token_budget=4,
    )
    params._bad_words_token_ids = [[7, 8]]
    return params


def requests():
    """Each takes a path, or gives a kernel a signature, that the others do not."""
    yield SamplingParams(temperature=0.0, logprobs=0)
    yield every_option()
    yield SamplingParams(min_tokens=2, stop_token_ids=[10], structured_outputs=json_only())
    yield SamplingParams(logprob_token_ids=[3])
    yield SamplingParams(logprob_token_ids=list(range(MAX_LOGPROB_TOKEN_IDS)))
    yield SamplingParams(logprobs=-1)


def json_only():
    return StructuredOutputsParams(json_object=True)


def new_sampler(params, vocab_size, device):
    """A sampler that holds one request, in slot 0."""
    states = RequestState(1, 64, 64, NUM_DRAFTS, vocab_size, device)
    markers = SimpleNamespace(
        reasoning_start_token_ids=[1],
        reasoning_end_token_ids=[2, 3],
        natural_reasoning_end_token_ids=[3],
    )
    sampler = Sampler(
        SimpleNamespace(reasoning_config=markers, speculative_config=None),
        1,
        vocab_size,
        device,
        states,
        num_speculative_tokens=NUM_DRAFTS + 1,
        enable_trace_replay=True,
        return_sampling_mask=True,
    )
    sampler.compute_nans = True
    states.add_request("a", len(PROMPT), PROMPT, len(PROMPT), 16)
    states.apply_staged_writes()
    sampler.add_request(0, params)
    sampler.apply_staged_writes()
    return sampler


def new_batch(num_logits, device):
    batch = InputBatch.make_dummy(1, num_logits, InputBuffers(1, 64, device))
    bounds = np.array([0, num_logits], dtype=np.int32)
    return replace(
        batch,
        req_ids=["a"],
        expanded_idx_mapping=batch.idx_mapping.repeat(num_logits),
        expanded_local_pos=torch.arange(num_logits, dtype=torch.int32, device=device),
        logits_indices=torch.arange(num_logits, device=device),
        cu_num_logits=torch.from_numpy(bounds).to(device),
        cu_num_logits_np=bounds,
    )


def new_rejection_sampler(sampler, method, device):
    config = SimpleNamespace(
        num_speculative_tokens=NUM_DRAFTS,
        enable_adaptive_verification=False,
        rejection_sample_method=method,
        synthetic_acceptance_rates=[0.8, 0.6, 0.4],
        fly_window_size=1 if method == "fly" else None,
        fly_entropy_threshold=0.3,
        fly_entropy_top_k=3,
    )
    return RejectionSampler(sampler, config, device)


def sample_every_way(vocab_size, dtype, device):
    """Launch all that can follow a model's logits. The results are not looked at."""
    logits = torch.zeros(NUM_DRAFTS + 1, vocab_size, dtype=dtype, device=device)
    plain, speculative = new_batch(1, device), new_batch(NUM_DRAFTS + 1, device)
    drafts = DraftLogitsCache(1, NUM_DRAFTS, vocab_size, dtype=dtype, fill=0.0, device=device)

    for params in requests():
        sampler = new_sampler(params, vocab_size, device)
        sampler(logits[:1], plain)
        for cache in (None, drafts):
            new_rejection_sampler(sampler, "standard", device)(logits, speculative, cache)

    sampler = new_sampler(SamplingParams(temperature=0.7), vocab_size, device)
    for method, cache in product(("synthetic", "block", "fly"), (None, drafts)):
        new_rejection_sampler(sampler, method, device)(logits, speculative, cache)

    states = sampler.sampling_states
    gumbel.gumbel_sample(
        logits[:1],
        plain.idx_mapping,
        states.temperature.gpu,
        states.seeds.gpu,
        plain.positions,
        apply_temperature=True,
        is_drafting=True,
        logits_cache=drafts.values,
        logits_cache_col=torch.zeros((), dtype=torch.int64, device=device),
    )

    grammar = StructuredOutputsWorker(vocab_size, mask_stride=NUM_DRAFTS + 1)
    allow_all = np.full((NUM_DRAFTS + 1, cdiv(vocab_size, 32)), -1, dtype=np.int32)
    grammar.apply_grammar_bitmask(logits, speculative, ["a"], allow_all)

    token_ids = prompt_logprob.get_prompt_logprobs_token_ids(
        NUM_DRAFTS + 1,
        speculative.query_start_loc,
        speculative.idx_mapping,
        sampler.req_states.num_computed_tokens.gpu,
        sampler.req_states.all_token_ids.gpu,
    )
    logprob.compute_topk_scores(logits, 1, token_ids)
