"""What to warm up: one case of each choice that makes Triton compile another kernel.

Batch sizes are not among them: graph capture runs most, and `compat.worker.compile_for_any_batch`
stops Triton from specialising the other kernels on them.
"""

from collections.abc import Iterator
from itertools import chain

import torch
from vllm import SamplingParams
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS, StructuredOutputsParams
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu_worker import Worker

from vllm_accel.config.gains import Gain
from vllm_accel.config.options import draft_depths
from vllm_accel.observability.startup import note_downgrade
from vllm_accel.worker.v2.features import obstacle
from vllm_accel.worker.v2.model_runner import AccelModelRunner
from vllm_accel.worker.v2.warmup.runner import WarmupBatch, WarmupRunner

# vLLM's logprob kernel has one form for each power of two, up to this many columns.
_WIDEST_LOGPROBS = 1024


@torch.inference_mode()
def warm_up(worker: Worker, runner: AccelModelRunner) -> None:
    if feature := obstacle(runner, Gain.WARM_UP):
        note_downgrade(
            f"only vLLM's own warm-up runs with {feature.name}, so a request may compile a kernel",
            "Send typical requests before you take traffic.",
        )
        return
    warmup = WarmupRunner(worker)
    runner.kv_connector.set_disabled(True)
    with runner.fast_path_off():
        for batch in filter(warmup.fits, chain(_sampling(runner), _recurrent_state(runner))):
            warmup.run(batch)
    # Capture has compiled the fast path's kernels, except for those around vLLM's sampler.
    for batch in filter(warmup.fits, _sampling(runner)):
        warmup.run(batch)
    runner.kv_connector.set_disabled(False)
    _logprobs(runner)
    if runner.model_config.is_moe:
        _expert_tiles(runner)
    torch.accelerator.synchronize()
    # Warm-up samples the widest and deepest batch, which serving may never need.
    torch.accelerator.empty_cache()


def _sampling(runner: GPUModelRunner) -> Iterator[WarmupBatch]:
    """vLLM warms up plain greedy and most settings together. These need other kernels."""
    budget = None if runner.vllm_config.reasoning_config is None else 1
    for sampling in (
        SamplingParams(temperature=0, logprobs=0, seed=0),
        SamplingParams(temperature=0.5, logprobs=0, seed=0),
        SamplingParams(temperature=0.5, top_k=2, top_p=0.5, seed=0),
        SamplingParams(
            allowed_token_ids=[0, 1],
            logprob_token_ids=[0],
            min_tokens=2,
            stop_token_ids=[1],
            structured_outputs=StructuredOutputsParams(json_object=True),
            thinking_token_budget=budget,
            seed=0,
        ),
    ):
        yield WarmupBatch((runner.num_speculative_steps,), sampling=sampling)


def _recurrent_state(runner: GPUModelRunner) -> Iterator[WarmupBatch]:
    """Recurrent layers split a batch by kind of row, and are compiled for each depth."""
    if not runner.model_config.is_hybrid:
        return
    short = runner.decode_query_len + 1
    for depth in sorted({0, *draft_depths(runner.vllm_config)}):
        yield WarmupBatch((depth,), prompt=short)
        yield WarmupBatch((depth, 0))
    if runner.vllm_config.use_replayssm_trackers:  # A prompt's chunk of one token empties its ring.
        yield WarmupBatch((), prompt=1, cached=short)
    # A prompt that passes a block's edge saves its state there for the prefix cache.
    block = runner.cache_config.block_size
    hashed = min(block, runner.cache_config.hash_block_size or block)
    edge = 2 * block if 2 * block + short < runner.max_model_len else block
    for beside in sorted({(), (0,), (runner.num_speculative_steps,)}):
        yield WarmupBatch(beside, prompt=hashed + short, cached=edge - hashed)


def _logprobs(runner: GPUModelRunner) -> None:
    assert runner.sampler is not None
    model = runner.model_config
    most = runner.vocab_size if model.max_logprobs < 0 else model.max_logprobs
    columns = min(most + 1, runner.vocab_size, _WIDEST_LOGPROBS)
    processed = model.logprobs_mode.startswith("processed")
    sampled = torch.zeros(1, dtype=torch.int64, device=runner.device)
    for dtype in {model.head_dtype, torch.float32 if processed else model.head_dtype}:
        logits = torch.zeros(1, runner.vocab_size, dtype=dtype, device=runner.device)
        for power in range((columns - 1).bit_length() + 1):
            compute_topk_scores(logits, min(2**power, columns) - 1, sampled)
        # Beam search within an allow-list asks for the logprobs of those tokens alone.
        for power in range(MAX_LOGPROB_TOKEN_IDS.bit_length()):
            compute_topk_scores(
                logits,
                num_logprobs=0,
                sampled_token_ids=sampled,
                logprob_token_ids_state=runner.sampler.logprob_token_ids_state,
                expanded_idx_mapping=sampled,
                max_per_req_token_ids=2**power,
            )


def _expert_tiles(runner: GPUModelRunner) -> None:
    """Expert kernels choose their tiles by the step's tokens, also beyond the widest graph."""
    graphed = runner.compilation_config.max_cudagraph_capture_size or 0
    for power in range(runner.max_num_tokens.bit_length()):
        for tokens in {2**power, 3 * 2**power // 2}:
            if graphed < tokens <= runner.max_num_tokens:
                runner._dummy_run(tokens, skip_eplb=True)
