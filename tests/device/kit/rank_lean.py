"""The lean drafter over several ranks: each rounds its own shards, and has its own blocks."""

from contextlib import nullcontext
from unittest.mock import patch

from tests.device.kit import checks
from tests.device.kit.lean import LeanReference, round_projections, rounded
from tests.device.kit.targets import VOCAB_SIZE

WORKER = "tests.device.kit.rank_worker.LargeVocabularyWorker"
LEAN = {"lean_drafter": True, "lookup": True}


def blocks_noted(host):
    head = host.runner.speculator.greedy_head
    host.notes["blocks"] = head._tokens[head._frequent_vocab].tolist()
    return nullcontext()


class _Reference(LeanReference):
    """For Qwen3.5's MTP head."""

    def __init__(self, full, blocks, device, ranks):
        self._ranks = ranks
        super().__init__(full, blocks, device)

    def _round_layers(self, drafter, device):
        round_projections(drafter.layer, device, self._ranks)
        fc = rounded(self.full.export()[1]["mtp.fc.weight"], device, bits=8)
        drafter.mix.weight.data = fc[:, drafter.width :]


def judged_as_lean(engine, blocks=None):
    """Drafts must be the lean drafter's picks. By default the whole vocabulary is one block."""
    ranks = engine.setup.arguments.get("tensor_parallel_size", 1)
    blocks = blocks or [list(range(VOCAB_SIZE))]
    reference = _Reference(engine.models.drafter, blocks, engine.device, ranks)
    return patch.object(engine.models, "drafter", reference)


def drafts_unjudged():
    return patch.multiple(checks, _draft_faults=lambda *_: [], _rate_faults=lambda _: [])
