"""Chooses, for each decode shape, between vLLM's pass and the fused one."""

import time
from collections.abc import Iterable
from functools import partial
from typing import Any, cast

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.models.interfaces_base import VllmModel
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_accel.backends.base import DeviceBackend
from vllm_accel.backends.fused_pass import DecodeBatch, FusedPass, LayerCache
from vllm_accel.config.options import SpeculationOptions
from vllm_accel.logger import logger
from vllm_accel.observability import startup
from vllm_accel.target.dense_model import NotCovered, read_model
from vllm_accel.target.shapes import Shape, group_shapes
from vllm_accel.target.trial import Trial, Verdict


class FusedTarget:
    """Until `choose` has run, it covers no shape."""

    def __init__(self, runner: GPUModelRunner, backend: DeviceBackend) -> None:
        self._runner, self._backend = runner, backend
        self._pass: FusedPass  # It holds a table that the graphs read.
        self._attentions: list[Attention] = []
        self._off_reason = "no decode batch has a full graph"
        self.verdicts: dict[Shape, Verdict] = {}

    def choose(self, shapes: Iterable[Shape]) -> None:
        """Compare the two passes. Call it before capture, once the KV cache exists."""
        try:
            self._build()
        except NotCovered as reason:
            self._off_reason = str(reason)
            return
        longest = self._runner.max_model_len
        taken = sorted({each for each in shapes if self._pass.takes(*each) and each[1] <= longest})
        if not taken:
            self._off_reason = "no full graph is for a decode batch that is small enough"
            return
        start = time.perf_counter()
        trial = Trial(self._runner, self._attentions)
        with trial.scratch_cache(max(query_len for _, query_len in taken)):
            batches = []
            for rows, query_len in taken:
                with trial.batch(rows, query_len) as inputs:
                    batches.append(self._batch(query_len, inputs))
            self._pass.compile(batches)
            for (rows, query_len), group in group_shapes(taken).items():
                verdict = trial.compare(rows, query_len, partial(self.forward, query_len))
                logger.debug("vllm_accel: fused pass of %d x %d: %s", rows, query_len, verdict)
                self.verdicts |= dict.fromkeys(group, verdict)
        logger.info(
            "vllm_accel: compiling and trying the fused target pass took %.1f s",
            time.perf_counter() - start,
        )
        if wrong := [shape for shape, verdict in self.verdicts.items() if not verdict.agrees]:
            startup.note_downgrade(
                f"the fused target pass disagrees with vLLM's for {_listed(wrong)}",
                "Those batches run vLLM's pass, so replies are right. Please report the model.",
            )

    def _build(self) -> None:
        config = self._runner.vllm_config
        if (kind := self._backend.fused_pass()) is None:
            raise NotCovered("this device has no kernels for it")
        if not SpeculationOptions.of(config).fused_target:
            raise NotCovered("fused_target is false")
        model, self._attentions = read_model(self._runner.get_model(), config)
        if reason := kind.unsupported_reason(model):
            raise NotCovered(reason)
        self._pass = kind(model)

    def covers(self, rows: int, query_len: int) -> bool:
        return (rows, query_len) in self.verdicts and self.verdicts[rows, query_len].wins

    def forward(self, query_len: int, ancestors: torch.Tensor | None = None, **inputs: Any) -> Any:
        """Stands in for `model(**inputs)`, inside the same forward context."""
        hidden_states, tapped = self._pass(self._batch(query_len, inputs, ancestors))
        return (hidden_states, tapped) if tapped else hidden_states

    def _batch(
        self, query_len: int, inputs: dict[str, Any], ancestors: torch.Tensor | None = None
    ) -> DecodeBatch:
        if (embeddings := inputs.get("inputs_embeds")) is None:
            embeddings = cast(VllmModel, self._runner.model).embed_input_ids(inputs["input_ids"])
        caches = []
        for attention in self._attentions:
            metadata, _, kv_cache, slot_mapping = get_attention_context(attention.layer_name)
            caches.append(LayerCache(kv_cache, metadata.block_table, slot_mapping))
        positions, seq_lens = inputs["positions"], metadata.seq_lens
        return DecodeBatch(embeddings, positions, seq_lens, query_len, caches, ancestors)

    def report(self) -> list[dict[str, Any]]:
        """Each shape, with the figures of the one that was tried for its group."""
        return [
            {"requests": rows, "query_len": query_len, "used": verdict.wins, **verdict._asdict()}
            for (rows, query_len), verdict in self.verdicts.items()
        ]

    def describe(self) -> str:
        """Its line in the start-up table."""
        if not self.verdicts:
            return f"off, because {self._off_reason}"
        won = {shape: verdict for shape, verdict in self.verdicts.items() if verdict.wins}
        slower = [shape for shape, v in self.verdicts.items() if v.agrees and not v.wins]
        line = "off"
        if won:
            gains = [verdict.stock_seconds / verdict.fused_seconds for verdict in won.values()]
            line = (
                f"on for {len(won)} batch shapes of up to {max(r * q for r, q in won)} tokens, "
                f"{min(gains):.2f} to {max(gains):.2f} times as fast as vLLM's"
            )
        return line + (f"; no gain for {_listed(slower)}" if slower else "")


def _listed(shapes: list[Shape]) -> str:
    return (
        ", ".join(f"{rows}x{query_len}" for rows, query_len in sorted(shapes))
        + " (requests x tokens)"
    )
