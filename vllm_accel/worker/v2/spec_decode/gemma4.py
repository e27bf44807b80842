"""vLLM's speculator for Gemma 4's drafter, on our graph managers and in the round."""

from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.gemma4.speculator import Gemma4Speculator

from vllm_accel.drafters.base import VerifiedBatch
from vllm_accel.worker.v2.spec_decode.speculator import AccelARSpeculator


class AccelGemma4Speculator(AccelARSpeculator, Gemma4Speculator):
    """The drafter reads the target's cache and writes none, so all its steps have one position."""

    def no_trees_reason(self) -> str | None:
        return "this kind of drafter"

    def _propose(self, verified: VerifiedBatch, depth: int, **options: Any) -> torch.Tensor:
        if depth == 0:  # vLLM would run the drafter, to fill a cache that it does not have.
            return self.draft_tokens[: verified.batch.num_reqs]
        return super()._propose(verified, depth, **options)
