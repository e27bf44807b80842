"""The verify stage: logits, sampling or rejection sampling, and logprobs.

It uses the same arithmetic and the same seeds as vLLM's samplers, so a request gets the same
tokens on and off the fast path. What those samplers decide on the host is a `Sampling` level.
"""

import torch
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.utils.math_utils import cdiv, round_up
from vllm.v1.sample.ops import topk_topp_sampler, topk_topp_triton
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample import gumbel, logprob, min_p
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from vllm_accel.backends.base import DeviceBackend
from vllm_accel.round.buffers import RoundBuffers
from vllm_accel.round.matching import MatchingSampler
from vllm_accel.round.processors import LogitsProcessors
from vllm_accel.round.sampling import Sampling, top_p_sampler
from vllm_accel.round.shape import RoundShape
from vllm_accel.round.target_pass import TargetPass
from vllm_accel.round.trees import Trees

# Graphs keep their logits for good, so a wide batch is verified in chunks. A chunk of this
# size has enough rows for the LM head's matmul to take longer than reading its weights again.
LOGITS_BUDGET_BYTES = 384 << 20


def split_rows(rows: int, bytes_per_row: int) -> list[range]:
    """Near-equal chunks within the budget. Starts at multiples of 4 keep pointers aligned."""
    most = max(4, LOGITS_BUDGET_BYTES // bytes_per_row // 4 * 4)
    size = round_up(cdiv(rows, cdiv(rows, most)), 4)
    return [range(start, min(start + size, rows)) for start in range(0, rows, size)]


class Verifier:
    def __init__(
        self,
        *,
        target: TargetPass,
        model_state: DefaultModelState,
        masked_token_ids: torch.Tensor | None,
        sampler: Sampler,
        rejection_sampler: RejectionSampler | None,
        draft_logits: DraftLogitsCache | None,
        processors: LogitsProcessors,
        trees: Trees | None,
        buffers: RoundBuffers,
        backend: DeviceBackend,
    ) -> None:
        self._target = target
        self._model_state = model_state
        self._masked_token_ids = masked_token_ids
        self._sampler = sampler
        self._rejection_sampler = rejection_sampler
        self._draft_logits = draft_logits
        self._processors = processors
        self._trees = trees
        self._buffers = buffers
        self._limits_graphs = backend.capabilities.max_graphs is not None
        states, settings = sampler.sampling_states, buffers.settings
        self._temperature, self._seeds = settings[states.temperature], settings[states.seeds]
        self._draft_temperature = settings[states.draft_temperature]
        self._top_k, self._top_p = settings[states.top_k], settings[states.top_p]
        self._min_p = settings[states.min_p]
        # Rejection sampling needs the filtered logits, and every other rule needs just a draw.
        self._only_draws = isinstance(rejection_sampler, MatchingSampler | None)
        self._top_p_sampler = top_p_sampler(sampler, backend) if self._only_draws else None
        # vLLM replaces its top-k scratch buffer when a batch outgrows it; graphs need theirs.
        self._scratch: dict[int, torch.Tensor] = {}

    def levels(self) -> list[Sampling]:
        """The levels that get graphs, rising. Each of the others would save next to nothing."""
        if self._top_p_sampler is not None:
            levels = [Sampling.TOP_P]
        elif self._only_draws:
            levels = [Sampling.SCALED, Sampling.FILTERED]
        else:
            levels = [Sampling.RAW, Sampling.SCALED, Sampling.FILTERED]
        if not self._limits_graphs:
            levels.append(Sampling.FULL)
        return [*levels, Sampling.LOGPROBS]

    def chunks(self, shape: RoundShape, level: Sampling) -> list[range]:
        logit_bytes = self._model_state.model_config.head_dtype.itemsize
        if self._needs_fp32_copy(level):
            logit_bytes += torch.float32.itemsize
        vocab_size = self._sampler.sampling_states.vocab_size
        return split_rows(shape.rows, shape.verify_len * vocab_size * logit_bytes)

    def _needs_fp32_copy(self, level: Sampling) -> bool:
        if self._top_p_sampler is not None:
            return level > Sampling.TOP_P
        return level > (Sampling.SCALED if self._only_draws else Sampling.RAW)

    def __call__(self, shape: RoundShape, level: Sampling) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens [rows, draft_depth + 1], and how many of each row are valid."""
        chunks = [
            self._verify(shape, slice(chunk.start, chunk.stop), level)
            for chunk in self.chunks(shape, level)
        ]
        if len(chunks) == 1:
            return chunks[0]
        sampled, counts = zip(*chunks, strict=True)
        return torch.cat(sampled), torch.cat(counts)

    def _verify(
        self, shape: RoundShape, rows: slice, level: Sampling
    ) -> tuple[torch.Tensor, torch.Tensor]:
        query_len = shape.verify_len
        tokens = slice(rows.start * query_len, rows.stop * query_len)
        hidden_states, _ = self._target.outputs(shape.num_tokens)
        raw = logits = self._model_state.compute_sample_logits(hidden_states[tokens])
        if self._masked_token_ids is not None:
            raw.index_fill_(-1, self._masked_token_ids, float("-inf"))
        if level >= Sampling.FULL:
            self._processors.apply_grammar(raw, rows, query_len)
        if self._needs_fp32_copy(level):
            logits = self._process(raw, rows, query_len, level)

        if self._only_draws or query_len == 1:
            drawn = self._draw(logits, tokens, scaled=self._needs_fp32_copy(level))
            sampled, counts = self._match(drawn, shape, rows)
        else:
            sampled, counts = self._rejection_sample(logits, rows, query_len, level)
        if shape.is_tree and self._trees and (table := self._trees.successors):
            table.own.learn(
                raw, self._buffers.draft_sampled[tokens], self._buffers.idx_mapping[rows]
            )
        if level == Sampling.LOGPROBS:
            processed = self._sampler.logprobs_mode in PROCESSED_LOGPROBS_MODES
            self._write_logprobs(logits if processed else raw, sampled, shape, rows)
        return sampled, counts

    def _process(
        self, raw: torch.Tensor, rows: slice, query_len: int, level: Sampling
    ) -> torch.Tensor:
        tokens = slice(rows.start * query_len, rows.stop * query_len)
        idx_mapping = self._buffers.readable_expanded_idx_mapping[tokens]
        logits = raw.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if level >= Sampling.FULL:
            self._processors.apply_settings(logits, rows, query_len)
        gumbel.apply_temperature(logits, idx_mapping, self._temperature)
        if level >= Sampling.FULL:
            min_p.apply_min_p(logits, idx_mapping, self._min_p)
        return self._filter(logits, tokens) if level >= Sampling.FILTERED else logits

    def _filter(self, logits: torch.Tensor, tokens: slice) -> torch.Tensor:
        idx_mapping = self._buffers.readable_expanded_idx_mapping[tokens]
        vocab_size = logits.shape[1]
        # A pad row's logits may be NaN, so it is given nothing to search for.
        is_padding = self._buffers.inputs.is_padding[tokens]
        top_k = self._top_k[idx_mapping].masked_fill_(is_padding, vocab_size)
        # The fused sampler applies top-p itself to the rows that have no top-k.
        skips_top_p = is_padding if self._top_p_sampler is None else top_k == vocab_size
        top_p = self._top_p[idx_mapping].masked_fill_(skips_top_p, 1)
        logits = topk_topp_sampler.apply_top_k_top_p(logits, top_k, top_p)
        held = topk_topp_triton._BUFFERS.values()
        self._scratch |= {id(t): t for each in held for t in each.values()}
        return logits

    def _draw(self, logits: torch.Tensor, tokens: slice, scaled: bool) -> torch.Tensor:
        """The token that each row of `logits` gives, by its request's seed and its position."""
        idx_mapping = self._buffers.expanded_idx_mapping[tokens]
        positions = self._buffers.inputs.positions[tokens]
        if self._top_p_sampler is not None:
            return self._top_p_sampler(
                logits,
                idx_mapping,
                positions,
                self._temperature,
                self._seeds,
                self._top_k,
                self._top_p,
                scaled,
            )
        drawn: torch.Tensor = gumbel.gumbel_sample(
            logits,
            idx_mapping,
            self._temperature,
            self._seeds,
            positions,
            apply_temperature=not scaled,
            is_drafting=False,
            use_fp64=self._sampler.use_fp64_gumbel,
        )
        return drawn

    def _match(
        self, drawn: torch.Tensor, shape: RoundShape, rows: slice
    ) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, buffers, query_len = self._buffers.inputs, self._buffers, shape.verify_len
        num_rows, matcher = rows.stop - rows.start, self._rejection_sampler
        if query_len == 1:
            return drawn.view(-1, 1), inputs.seq_lens.new_ones(num_rows)
        assert isinstance(matcher, MatchingSampler)
        if shape.is_tree and (trees := self._trees):
            return trees.verifier.walk(
                drawn,
                shape,
                rows,
                buffers.idx_mapping,
                inputs.positions,
                self._seeds,
                matcher.synthetic_conditional_rates,
            )
        tokens = slice(rows.start * query_len, rows.stop * query_len)
        return matcher.match(
            drawn,
            buffers.draft_sampled[tokens],
            inputs.positions[tokens],
            buffers.readable_expanded_idx_mapping[tokens],
            inputs.query_start_loc[: num_rows + 1],
            self._seeds,
            query_len,
        )

    def _rejection_sample(
        self, logits: torch.Tensor, rows: slice, query_len: int, level: Sampling
    ) -> tuple[torch.Tensor, torch.Tensor]:
        buffers, rules = self._buffers, self._rejection_sampler
        tokens = slice(rows.start * query_len, rows.stop * query_len)
        assert rules is not None
        sampled, counts = rejection_sampler_utils.rejection_sample(
            logits,
            self._draft_logits,
            buffers.draft_sampled[tokens],
            buffers.inputs.query_start_loc[: rows.stop - rows.start + 1],
            buffers.inputs.positions[tokens],
            buffers.readable_idx_mapping[rows],
            buffers.readable_expanded_idx_mapping[tokens],
            buffers.expanded_local_pos[tokens],
            self._temperature,
            self._seeds,
            query_len - 1,
            rules.synthetic_conditional_rates,
            use_fp64=self._sampler.use_fp64_gumbel,
            use_block_verification=rules.use_block_verification,
            fly_window_size=rules.fly_window_size,
            fly_entropy_threshold=rules.fly_entropy_threshold,
            fly_entropy_top_k=rules.fly_entropy_top_k,
            skip_masked_vocab_blocks=level >= Sampling.FILTERED,
            draft_temperature=self._draft_temperature,
        )
        return sampled, counts

    def _write_logprobs(
        self, logits: torch.Tensor, sampled: torch.Tensor, shape: RoundShape, rows: slice
    ) -> None:
        """For each entry of `sampled`. Those past a row's count are never read."""
        buffers, width = self._buffers, sampled.shape[1]
        tokens = slice(rows.start * width, rows.stop * width)
        if shape.is_tree and (trees := self._trees):
            logits = logits[trees.storage.path_tokens[tokens] - rows.start * shape.verify_len]
        scores = logprob.compute_topk_scores(
            logits,
            buffers.logprobs.shape[1] - 1,
            sampled.flatten().clamp(0, logits.shape[1] - 1),
            logits_mode=self._sampler.logprobs_mode.endswith("logits"),
        )
        buffers.logprob_token_ids[tokens].copy_(scores.logprob_token_ids)
        buffers.logprobs[tokens].copy_(scores.logprobs)
        buffers.token_ranks[tokens].copy_(scores.selected_token_ranks)
