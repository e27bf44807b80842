"""Qwen3.5's MTP drafter in the fused pass: after its input projection, it is a one-layer target."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from vllm.kernels.triton.fused_pre_fc_norms import fused_pre_fc_norms
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_accel.backends.base import DeviceBackend
from vllm_accel.compat import worker as worker_compat
from vllm_accel.target.families import Reading, read_drafter
from vllm_accel.target.scratch import Engine, Scratch
from vllm_accel.target.target import FusedTarget
from vllm_accel.target.trial import Trial

# Inside this, a lean drafter multiplies by its original weights.
Originals = Callable[[Any], AbstractContextManager[None]]


class _DrafterScratch(Scratch):
    def _inputs(self, batch: InputBatch) -> dict[str, Any]:
        # The drafter normalises the target's states, so any that differ from token to token do.
        hidden_states = self._engine.model.embed_input_ids(batch.input_ids).flip(-1)
        return {
            "input_ids": batch.input_ids,
            "positions": batch.positions,
            "hidden_states": hidden_states,
            "inputs_embeds": None,
        }


class FusedDrafter(FusedTarget):
    """It must agree with the original weights, and be faster than the lean drafter if that is on.

    Its `Engine` has the drafter's model and input buffers.
    """

    name = "fused draft pass"

    def __init__(self, backend: DeviceBackend, originals: Originals) -> None:
        super().__init__(backend)
        self._originals = originals
        self._off_reason = (
            "it needs the fast path, and greedy drafts under `auto` or the lean drafter"
        )

    def standing_in(self, rows: int) -> AbstractContextManager[None]:
        """Inside this, the model's passes over `rows` equal rows are fused where that won."""
        model = self._engine.model
        otherwise = model.forward

        def forward(**inputs: Any) -> Any:
            query_len = len(inputs["positions"]) // rows
            fused = self.covers(rows, query_len)
            return self.forward(query_len, **inputs) if fused else otherwise(**inputs)

        return worker_compat.forward_replaced(model, forward)

    def _read(self, engine: Engine) -> Reading:
        with self._originals(engine.model):
            return read_drafter(engine.model)

    def _new_trial(self, engine: Engine) -> tuple[Scratch, Trial]:
        scratch = _DrafterScratch(engine, self._reading)
        return scratch, Trial(
            engine, scratch, self._reading.model, lambda: self._originals(engine.model)
        )

    def _embeddings(self, inputs: dict[str, Any]) -> torch.Tensor:
        predictor = self._engine.model.model
        of_tokens, of_states = predictor.pre_fc_norm_embedding, predictor.pre_fc_norm_hidden
        both = fused_pre_fc_norms(
            super()._embeddings(inputs),
            inputs["hidden_states"],
            of_tokens.weight,
            of_states.weight,
            of_tokens.variance_epsilon,
        )
        projected: torch.Tensor = predictor.fc(both)
        return projected
