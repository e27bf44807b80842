"""Applies grammars and the settings that change logits, in vLLM's order, inside a graph.

Three of vLLM's kernels do not fit here. Its grammar and bad-words kernels take their grid from
the batch's requests, and its penalty kernel takes a row's drafts for a chain. Ours follow
`parents` from a token back to the root, so they serve chains and trees alike.
"""

import torch
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample import logit_bias, thinking_budget
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

from vllm_accel.round.buffers import RoundBuffers
from vllm_accel.round.sampling import built_in_processors

_BLOCK = 2048


@triton.jit
def _unpack_bits(words_ptr, num_words, BLOCK: tl.constexpr):
    """Whether the bit of each token in this program's block is set."""
    words = tl.program_id(1) * (BLOCK // 32) + tl.arange(0, BLOCK // 32)
    packed = tl.load(words_ptr + words, mask=words < num_words, other=0)
    return tl.reshape(packed[:, None] & (1 << tl.arange(0, 32))[None, :], (BLOCK,)) != 0


@triton.jit(do_not_specialize=["query_len"])
def _grammar_kernel(
    logits_ptr,  # [tokens, vocab_size]
    logits_stride,
    first_mask_ptr,  # [rows], -1 without a grammar
    bitmask_ptr,  # [masks, num_words]
    num_words,
    vocab_size,
    query_len,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0)
    first_mask = tl.load(first_mask_ptr + token // query_len)
    if first_mask >= 0:
        bitmask_ptr += (first_mask + token % query_len) * num_words
        allowed = _unpack_bits(bitmask_ptr, num_words, BLOCK)
        ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        block_ptr = logits_ptr + token.to(tl.int64) * logits_stride + ids
        # Ascend honours a store's mask only if it is a range.
        logits = tl.load(block_ptr, mask=ids < vocab_size).to(tl.float32)
        tl.store(block_ptr, tl.where(allowed, logits, float("-inf")), mask=ids < vocab_size)


@triton.jit(do_not_specialize=["query_len"])
def _penalties_kernel(
    logits_ptr,  # [tokens, vocab_size] float32
    idx_mapping_ptr,  # [tokens], as are the next three
    depths_ptr,
    parents_ptr,
    token_ids_ptr,
    repetition_ptr,  # [max_num_reqs], as are the next two
    frequency_ptr,
    presence_ptr,
    in_prompt_ptr,  # [max_num_reqs, num_words] a bit for each token
    num_words,
    counts_ptr,  # [max_num_reqs, vocab_size] in the reply so far
    vocab_size,
    query_len,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0)
    req_idx = tl.load(idx_mapping_ptr + token)
    repetition = tl.load(repetition_ptr + req_idx)
    frequency, presence = tl.load(frequency_ptr + req_idx), tl.load(presence_ptr + req_idx)
    if (req_idx >= 0) & ((repetition != 1.0) | (frequency != 0.0) | (presence != 0.0)):
        ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        counts = tl.load(counts_ptr + req_idx * vocab_size + ids, mask=ids < vocab_size, other=0)
        root, node = token // query_len * query_len, token
        for _ in range(tl.load(depths_ptr + token)):
            counts += (ids == tl.load(token_ids_ptr + node)).to(tl.int32)
            node = root + tl.load(parents_ptr + node)
        in_prompt = _unpack_bits(in_prompt_ptr + req_idx * num_words, num_words, BLOCK)

        block_ptr = logits_ptr + token.to(tl.int64) * vocab_size + ids
        logits = tl.load(block_ptr, mask=ids < vocab_size, other=0.0)
        factor = tl.where(in_prompt | (counts > 0), repetition, 1.0)
        logits *= tl.where(logits > 0, 1.0 / factor, factor)
        logits -= frequency * counts.to(tl.float32)
        logits -= tl.where(counts > 0, presence, 0.0)
        tl.store(block_ptr, logits, mask=ids < vocab_size)


@triton.jit(do_not_specialize=["query_len"])
def _bad_words_kernel(
    logits_ptr,  # [tokens, vocab_size] float32
    idx_mapping_ptr,  # [tokens], as are the next three
    depths_ptr,
    parents_ptr,
    token_ids_ptr,
    num_words_ptr,  # [max_num_reqs]
    word_starts_ptr,  # [max_num_reqs, max_words + 1]
    word_starts_stride,
    word_tokens_ptr,  # [max_num_reqs, max_tokens]
    word_tokens_stride,
    history_ptr,  # [max_num_reqs, max_model_len]
    history_stride,
    prompt_len_ptr,  # [max_num_reqs]
    total_len_ptr,  # [max_num_reqs]
    vocab_size,
    query_len,
):
    """Forbid a word's last token where the reply, with the drafts so far, ends in its others."""
    token = tl.program_id(0)
    req_idx = tl.load(idx_mapping_ptr + token)
    if req_idx >= 0:
        word_starts_ptr += req_idx * word_starts_stride
        word_tokens_ptr += req_idx * word_tokens_stride
        history_ptr += req_idx * history_stride
        root, depth = token // query_len * query_len, tl.load(depths_ptr + token)
        total_len = tl.load(total_len_ptr + req_idx)
        reply_len = total_len - tl.load(prompt_len_ptr + req_idx) + depth
        for word in range(tl.load(num_words_ptr + req_idx)):
            first, last = tl.load(word_starts_ptr + word), tl.load(word_starts_ptr + word + 1) - 1
            matched, node = token * 0, token
            for back in range(tl.minimum(last - first, reply_len)):
                known = tl.load(history_ptr + total_len - 1 - tl.maximum(back - depth, 0))
                actual = tl.where(back < depth, tl.load(token_ids_ptr + node), known)
                matched += (actual == tl.load(word_tokens_ptr + last - 1 - back)).to(tl.int32)
                node = root + tl.maximum(tl.load(parents_ptr + node), 0)
            if matched == last - first:
                row_ptr = logits_ptr + token.to(tl.int64) * vocab_size
                tl.store(row_ptr + tl.load(word_tokens_ptr + last), float("-inf"))


class LogitsProcessors:
    """`rows` is a range of the batch, and `logits` has `query_len` rows for each of them."""

    def __init__(self, sampler: Sampler, req_states: RequestState, buffers: RoundBuffers) -> None:
        self._states, self._buffers, self._settings = req_states, buffers, buffers.settings
        self._positions = buffers.inputs.positions
        self._bias, self._penalties, self._bad_words = built_in_processors(sampler)
        self._thinking = sampler.thinking_budget_state

    def apply_grammar(self, logits: torch.Tensor, rows: slice, query_len: int) -> None:
        bitmask, vocab_size = self._buffers.grammar_bitmask, logits.shape[1]
        _grammar_kernel[len(logits), triton.cdiv(vocab_size, _BLOCK)](
            logits,
            logits.stride(0),
            self._buffers.first_grammar_mask[rows],
            bitmask,
            bitmask.shape[1],
            vocab_size,
            query_len,
            BLOCK=_BLOCK,
        )

    def apply_settings(self, logits: torch.Tensor, rows: slice, query_len: int) -> None:
        """Everything between the grammar and the temperature. `logits` is contiguous float32."""
        buffers, settings, states = self._buffers, self._settings, self._states
        tokens = slice(rows.start * query_len, rows.stop * query_len)
        vocab_size, penalties, words = logits.shape[1], self._penalties, self._bad_words
        paths = (
            buffers.expanded_idx_mapping[tokens],
            buffers.expanded_local_pos[tokens],
            buffers.parents[tokens],
            buffers.draft_sampled[tokens],
        )
        self._apply_bias(logits, tokens)
        _penalties_kernel[len(logits), triton.cdiv(vocab_size, _BLOCK)](
            logits,
            *paths,
            settings[penalties.repetition_penalty],
            settings[penalties.frequency_penalty],
            settings[penalties.presence_penalty],
            penalties.prompt_bin_mask,
            penalties.prompt_bin_mask.shape[1],
            penalties.output_bin_counts,
            vocab_size,
            query_len,
            BLOCK=_BLOCK,
        )
        _bad_words_kernel[(len(logits),)](
            logits,
            *paths,
            settings[words.num_bad_words],
            words.bad_word_offsets.gpu,
            words.bad_word_offsets.gpu.stride(0),
            words.bad_word_token_ids.gpu,
            words.bad_word_token_ids.gpu.stride(0),
            states.all_token_ids.gpu,
            states.all_token_ids.gpu.stride(0),
            settings[states.prompt_len],
            states.total_len.gpu,
            vocab_size,
            query_len,
            num_warps=1,
        )
        if self._thinking.enabled:
            self._apply_thinking_budget(logits, rows, tokens)

    def _apply_bias(self, logits: torch.Tensor, tokens: slice) -> None:
        bias, settings = self._bias, self._settings
        logit_bias.apply_logit_bias(
            logits,
            self._buffers.readable_expanded_idx_mapping[tokens],
            self._positions[tokens],
            settings[bias.num_allowed_token_ids],
            bias.allowed_token_ids.gpu,
            settings[bias.num_logit_bias],
            bias.logit_bias_token_ids.gpu,
            bias.logit_bias.gpu,
            settings[bias.min_lens],
            settings[bias.num_stop_token_ids],
            settings[bias.restore_when_all_masked],
            bias.stop_token_ids.gpu,
            check_all_masked_rows=True,
        )

    def _apply_thinking_budget(self, logits: torch.Tensor, rows: slice, tokens: slice) -> None:
        """For chains only. At index -1 the budget reads as -1, so pad rows are skipped."""
        buffers, thinking = self._buffers, self._thinking
        thinking_budget.apply_thinking_budget(
            logits,
            buffers.idx_mapping[rows],
            buffers.expanded_idx_mapping[tokens],
            self._settings[thinking.thinking_token_budget],
            self._states.all_token_ids.gpu,
            self._states.total_len.gpu,
            buffers.draft_sampled[tokens],
            buffers.expanded_local_pos[tokens],
            thinking.cached_last_start,
            thinking.cached_last_end,
            thinking.cached_scan_pos,
            thinking.reasoning_start_token_ids,
            thinking.natural_reasoning_end_token_ids,
            thinking.reasoning_end_token_ids,
        )
