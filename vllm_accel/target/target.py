"""Chooses, for each decode shape, between vLLM's pass and the fused one."""

import time
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.attention.attention import get_attention_context

from vllm_accel.backends.base import DeviceBackend
from vllm_accel.backends.block_tables import LayerTables, tables_by_layer
from vllm_accel.backends.fused_pass import DecodeBatch, FusedPass, LayerCache, cache_view
from vllm_accel.config.gains import Gain, Settings, first_obstacle
from vllm_accel.config.options import SpeculationOptions
from vllm_accel.logger import logger
from vllm_accel.observability import startup
from vllm_accel.target import NotCovered
from vllm_accel.target.families import Reading, read_model, read_states
from vllm_accel.target.scratch import Engine, Scratch
from vllm_accel.target.shapes import Shape, group_shapes
from vllm_accel.target.trial import Trial, Verdict

_REPORT_IT = "Those batches run vLLM's pass, so replies are right. Please report the model."


class FusedTarget:
    """Until `choose` has run, it covers no shape."""

    name = "fused target pass"

    def __init__(self, backend: DeviceBackend) -> None:
        self._backend = backend
        self._engine: Engine
        self._tables: LayerTables
        self._reading: Reading
        self._pass: FusedPass  # It holds a table that the graphs read.
        self._off_reason = "no decode batch has a full graph"
        self.verdicts: dict[Shape, Verdict] = {}

    def choose(self, engine: Engine, shapes: Iterable[Shape]) -> None:
        """Compare the two passes. Call it before capture, once the KV cache exists."""
        try:
            self._build(engine)
            self.verdicts = self._try(engine, shapes)
        except NotCovered as reason:
            self._off_reason = str(reason)
        except Exception as error:
            # The pass is optional, so a model that it cannot read or compile must still start.
            # After a fault on the device, the next call to it ends the start all the same.
            logger.exception("vllm_accel: the %s failed", self.name)
            self._off_reason = f"trying it raised {type(error).__name__}"
            startup.note_downgrade(f"the {self.name} is off: {self._off_reason}", _REPORT_IT)
        if wrong := [shape for shape, verdict in self.verdicts.items() if not verdict.agrees]:
            disagreement = f"the {self.name} disagrees with vLLM's for {_listed(wrong)}"
            startup.note_downgrade(disagreement, _REPORT_IT)

    def _build(self, engine: Engine) -> None:
        if (kind := self._backend.fused_pass()) is None:
            raise NotCovered("this device has no kernels for it")
        if not SpeculationOptions.of(engine.config).fused_target:
            raise NotCovered("fused_target is false")
        if feature := first_obstacle(Gain.FUSED_PASS, Settings.of(engine.config)):
            raise NotCovered(f"of {feature.name}")
        reading = self._read(engine)
        if reason := kind.unsupported_reason(reading.model):
            raise NotCovered(reason)
        self._engine, self._reading, self._pass = engine, reading, kind(reading.model)
        self._tables = tables_by_layer(engine.attn_groups, engine.block_tables)

    def _read(self, engine: Engine) -> Reading:
        return read_model(engine.model, engine.config.model_config.max_model_len)

    def _new_trial(self, engine: Engine) -> tuple[Scratch, Trial]:
        scratch = Scratch(engine, self._reading)
        return scratch, Trial(engine, scratch, self._reading.model)

    def _try(self, engine: Engine, shapes: Iterable[Shape]) -> dict[Shape, Verdict]:
        longest = engine.config.model_config.max_model_len
        taken = sorted({each for each in shapes if self._pass.takes(*each) and each[1] <= longest})
        if not taken:
            raise NotCovered("no full graph is for a decode batch that is small enough")
        start, groups = time.perf_counter(), group_shapes(taken)
        verdicts: dict[Shape, Verdict] = {}
        scratch, trial = self._new_trial(engine)
        with scratch.caches(max(q for _, q in taken), max(r * q for r, q in groups)):
            batches = []
            for rows, query_len in taken:
                with scratch.batch(rows, query_len) as inputs:
                    batches.append(self._batch(query_len, inputs))
            self._pass.compile(batches)
            for (rows, query_len), group in groups.items():
                verdict = trial.compare(rows, query_len, partial(self.forward, query_len))
                logger.debug("vllm_accel: fused pass of %d x %d: %s", rows, query_len, verdict)
                verdicts |= dict.fromkeys(group, verdict)
        logger.info(
            "vllm_accel: compiling and trying the %s took %.1f s",
            self.name,
            time.perf_counter() - start,
        )
        return verdicts

    def covers(self, rows: int, query_len: int) -> bool:
        return (rows, query_len) in self.verdicts and self.verdicts[rows, query_len].wins

    def forward(self, query_len: int, ancestors: torch.Tensor | None = None, **inputs: Any) -> Any:
        """Stands in for `model(**inputs)`, inside the same forward context."""
        hidden_states, tapped = self._pass(self._batch(query_len, inputs, ancestors))
        return (hidden_states, tapped) if tapped else hidden_states

    def _batch(
        self, query_len: int, inputs: dict[str, Any], ancestors: torch.Tensor | None = None
    ) -> DecodeBatch:
        embeddings = self._embeddings(inputs)
        caches, rows = [], len(embeddings) // query_len
        for attention in self._reading.attentions:
            *_, slot_mapping = get_attention_context(attention.layer_name)
            table = self._tables[attention.layer_name][:rows]
            caches.append(LayerCache(cache_view(attention), table, slot_mapping))
        positions, seq_lens = inputs["positions"], self._engine.input_buffers.seq_lens[:rows]
        states = read_states(self._reading)
        return DecodeBatch(embeddings, positions, seq_lens, query_len, caches, ancestors, states)

    def _embeddings(self, inputs: dict[str, Any]) -> torch.Tensor:
        """What enters the first layer."""
        embeddings: torch.Tensor | None = inputs.get("inputs_embeds")
        if embeddings is None:
            embeddings = self._engine.model.embed_input_ids(inputs["input_ids"])
        return embeddings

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
