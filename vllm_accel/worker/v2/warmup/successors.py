"""Loads the table of successors, or builds it by having the model read its own vocabulary.

Each token stands in a few prompts of shuffled tokens, and the prompts' logprobs give what follows
it. That needs no tokenizer and no decoding, and it treats every language alike. The model's own
text would miss most of the vocabulary, and few requests at once would write too little of it.
"""

import time

import numpy as np
import torch
from vllm.config import ModelConfig
from vllm.distributed import get_tp_group
from vllm.v1.worker.gpu_worker import Worker

from vllm_accel.backends.quiet import quiet_device
from vllm_accel.config.gains import Gain
from vllm_accel.drafters.successors import cache
from vllm_accel.drafters.successors.entries import NUM_SUCCESSORS, Entries
from vllm_accel.observability.startup import note_downgrade
from vllm_accel.worker.v2.features import obstacle
from vllm_accel.worker.v2.model_runner import AccelModelRunner
from vllm_accel.worker.v2.warmup.runner import WarmupRunner

# What is left after this long is built at the next start. Low ids go first, as the commonest.
MAX_SECONDS = 20.0
# How many prompts each token stands in.
_CONTEXTS = 2
# A prompt also has a token before these, and one after, whose logprobs are the last one's.
_SHUFFLED_TOKENS, _OTHER_TOKENS = 62, 2
_MAX_STEP_TOKENS = 1024


@torch.inference_mode()
def fill_successors(worker: Worker, runner: AccelModelRunner) -> str:
    """Returns the table's line in the start-up table."""
    if feature := obstacle(runner, Gain.SUCCESSORS):
        return f"off, not supported with {feature.name}"
    assert runner.lookup is not None and runner.lookup.successors is not None
    table = runner.lookup.successors
    # All ranks must draft the same tokens, so the first one's file and clock decide.
    ranks, vocab_size = get_tp_group(), len(table.tokens)
    path = cache.path_for(runner.get_model()) if ranks.is_first_rank else None
    entries: Entries = ranks.broadcast_object(path and cache.load(path, vocab_size))
    origin = f"read from {path or 'the first rank'}"
    if not entries.is_complete:
        start, verb = time.perf_counter(), "extended" if entries.num_known else "built"
        _extend(entries, worker, runner)
        entries = ranks.broadcast_object(entries)
        origin = f"{verb} from the model in {time.perf_counter() - start:.1f} s"
        try:
            if path is not None:
                cache.save(path, entries)
                origin += f", kept in {path}"
        except OSError as error:
            note_downgrade(
                f"the table of successors cannot be kept ({error}), so each start builds it",
                "Set VLLM_CACHE_ROOT to a folder that can be written.",
            )
    table.fill(entries)
    if entries.is_complete:
        return f"on, {origin}"
    return f"on for {entries.num_known} of {vocab_size} tokens (the next start adds more), {origin}"


@quiet_device()
def _extend(entries: Entries, worker: Worker, runner: AccelModelRunner) -> None:
    warmup = WarmupRunner(worker)
    room = min(runner.max_num_tokens, runner.max_model_len - 1) - _OTHER_TOKENS
    length = max(1, min(_SHUFFLED_TOKENS, room))
    prompts = min(
        warmup.max_prompts(length + _OTHER_TOKENS), _MAX_STEP_TOKENS // (length + _OTHER_TOKENS)
    )
    deadline = None
    runner.kv_connector.set_disabled(True)
    while not entries.is_complete:
        ids = np.arange(
            entries.num_known, min(entries.num_known + prompts * length, len(entries.tokens))
        )
        random = np.random.default_rng(entries.num_known)
        contexts = [
            _read(random.permutation(ids), length, warmup, runner.model_config)
            for _ in range(_CONTEXTS)
        ]
        tokens, logprobs = (np.stack(each, axis=1) for each in zip(*contexts, strict=True))
        entries.extend(tokens, logprobs)
        # The first steps may compile kernels, which is not counted.
        deadline = deadline or time.perf_counter() + MAX_SECONDS
        if get_tp_group().broadcast_object(time.perf_counter() >= deadline):
            break
    runner.kv_connector.set_disabled(False)
    torch.accelerator.empty_cache()


def _read(
    ids: np.ndarray, length: int, warmup: WarmupRunner, model: ModelConfig
) -> tuple[np.ndarray, np.ndarray]:
    """The best tokens after each of `ids`, and their logprobs: [ids, NUM_SUCCESSORS], by id."""
    first = getattr(model.hf_text_config, "bos_token_id", None)
    if not (isinstance(first, int) and 0 <= first < model.get_vocab_size()):
        first = 0
    text = np.where(np.isin(ids, _placeholders(model)), first, ids).tolist()
    prompts = [[first, *text[at : at + length], first] for at in range(0, len(text), length)]
    scored = warmup.prompt_logprobs(prompts, NUM_SUCCESSORS)
    # Row 0 follows `first`, and column 0 is the token that the prompt goes on with.
    tokens = torch.cat([each.logprob_token_ids[1:, 1:] for each in scored])
    logprobs = torch.cat([each.logprobs[1:, 1:] for each in scored])
    by_id = np.argsort(ids)
    return tokens.numpy()[by_id], logprobs.float().numpy()[by_id]


def _placeholders(model: ModelConfig) -> list[int]:
    """A multimodal model may look for an image or a sound wherever one of these stands."""
    return [
        value
        for key, value in model.hf_config.to_dict().items()
        if key.startswith(("image_", "video_", "vision_", "audio_"))
        if key.endswith(("_token_id", "_token_index")) and isinstance(value, int)
    ]
