"""Makes a loaded drafter lean: low-precision copies of its linear layers and its LM head."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_accel.backends.base import DeviceBackend
from vllm_accel.drafters.lean.frequent_vocab import rank_tokens
from vllm_accel.drafters.lean.layers import (
    choose_row_limits,
    quantise_layers,
    refresh_layers,
)
from vllm_accel.drafters.lean.lm_head import (
    GreedyHead,
    SamplingHead,
    Shard,
    unsupported_reason,
)
from vllm_accel.logger import logger
from vllm_accel.observability.startup import note_downgrade


class LeanDrafter:
    """A speculator holds one of these, and asks its LM head in place of the model's."""

    # At most one is set, and neither if the model must keep its own LM head.
    greedy_head: GreedyHead | None = None
    sampling_head: SamplingHead | None = None

    @torch.no_grad()
    def __init__(
        self,
        config: VllmConfig,
        backend: DeviceBackend,
        model: nn.Module,
        target_model: nn.Module,
        *,
        hidden_size: int,
        needs_all_logits: bool,
    ) -> None:
        self._config, self._model = config, model
        matmul, vocab_size = backend.low_precision_matmul(), config.model_config.get_vocab_size()
        layers = quantise_layers(model, target_model, matmul)
        if (reason := unsupported_reason(model, hidden_size, vocab_size, matmul)) is None:
            shard, max_num_reqs = Shard(model, vocab_size), config.scheduler_config.max_num_seqs
            if needs_all_logits:
                self.sampling_head = SamplingHead(shard, matmul)
            else:
                self.greedy_head = GreedyHead(shard, matmul, max_num_reqs, self._rank_tokens)
        log_copies(layers, self.greedy_head or self.sampling_head, reason)

    def _rank_tokens(self) -> np.ndarray:
        config = self._config.model_config
        tokenizer = cached_tokenizer_from_config(config)
        if tokenizer is None:
            note_downgrade(
                "with skip_tokenizer_init, the lean drafter assumes that low ids are frequent",
                "Load the tokenizer to draft well in languages whose ids are high.",
            )
            stops = getattr(config.hf_text_config, "eos_token_id", None)
            return rank_tokens(config.get_vocab_size(), [], np.ravel(stops or []).tolist())
        texts = (tokenizer.decode([token]) for token in range(len(tokenizer)))
        special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
        return rank_tokens(config.get_vocab_size(), texts, special)

    @torch.inference_mode()
    def refresh(self) -> None:
        """Follow a change to the drafter's weights, or to an LM head that it shares."""
        refresh_layers(self._model)
        if head := self.greedy_head or self.sampling_head:
            head.refresh()

    @torch.inference_mode()
    def before_capture(self) -> None:
        choose_row_limits(self._model)

    def add_request(self, req_idx: int, prompt: Sequence[int]) -> None:
        if self.greedy_head and self.greedy_head.request_vocab:
            self.greedy_head.request_vocab.add_request(req_idx, prompt)


def log_copies(layers: dict[str, str | None], lm_head: object, lm_head_reason: str | None) -> None:
    """Say what was copied. A reason says why that part was not."""
    copied = f"{list(layers.values()).count(None)} of {len(layers)} linear layers"
    if lm_head_reason is None:
        copied += f" and the LM head ({lm_head})"
    names = defaultdict(list)
    for name, reason in (layers | {"the LM head": lm_head_reason}).items():
        if reason is not None:
            names[reason].append(name)
    left = "".join(f" Left alone ({why}): {', '.join(group)}." for why, group in names.items())
    logger.info("vllm_accel: the lean drafter quantised %s.%s", copied, left)
