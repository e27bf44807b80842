"""Holds the low-precision copies of a loaded drafter's linear layers and LM head."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import nn

from vllm_accel.backends.low_precision import LowPrecisionMatmul
from vllm_accel.drafters.lean.greedy_head import GreedyHead
from vllm_accel.drafters.lean.layers import choose_row_limits, quantise_layers, refresh_layers
from vllm_accel.drafters.lean.lm_head import SamplingHead
from vllm_accel.logger import logger

Head = GreedyHead | SamplingHead


class LeanCopies:
    """The layers use their copies by themselves. A speculator asks `head` for its drafts."""

    def __init__(
        self,
        model: nn.Module,
        target_model: nn.Module,
        matmul: type[LowPrecisionMatmul],
        copy_head: Callable[[], Head],
        original_head_reason: str | None,
    ) -> None:
        self._model = model
        reasons = quantise_layers(model, target_model, matmul)
        self.head = copy_head() if original_head_reason is None else None
        self._log(reasons, original_head_reason)

    def _log(self, layer_reasons: dict[str, str | None], head_reason: str | None) -> None:
        """Say what was copied. A reason says why that part was not."""
        copied = f"{list(layer_reasons.values()).count(None)} of {len(layer_reasons)} linear layers"
        if self.head is not None:
            copied += f" and the LM head ({self.head})"
        names = defaultdict(list)
        for name, reason in (layer_reasons | {"the LM head": head_reason}).items():
            if reason is not None:
                names[reason].append(name)
        left = "".join(f" Left alone ({why}): {', '.join(group)}." for why, group in names.items())
        logger.info("vllm_accel: the lean drafter quantised %s.%s", copied, left)

    @torch.inference_mode()
    def refresh(self) -> None:
        """Follow a change to the drafter's weights, or to an LM head that it shares."""
        refresh_layers(self._model)
        if self.head is not None:
            self.head.refresh()

    @torch.inference_mode()
    def before_capture(self) -> None:
        choose_row_limits(self._model)
        if isinstance(self.head, GreedyHead):
            self.head.choose_row_limit()
