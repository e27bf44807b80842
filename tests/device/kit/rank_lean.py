"""The lean drafter over several ranks: each rounds its own shards, and has its own blocks."""

from unittest.mock import patch

import torch

from tests.device.kit.lean import LeanReference, round_projections, rounded
from tests.device.kit.targets import VOCAB_SIZE

WORKER = "tests.device.kit.rank_worker.HeadsKeptWorker"
LEAN = {"lean_drafter": True, "lookup": True}


class _Reference(LeanReference):
    """For Qwen3.5's MTP head."""

    def __init__(self, full, blocks, device, ranks):
        self._ranks = ranks
        super().__init__(full, blocks, device)

    def _round_layers(self, drafter, device):
        round_projections(drafter.layer, device, self._ranks)
        fc = rounded(self.full.export()[1]["mtp.fc.weight"], device, bits=8)
        drafter.mix.weight.data = fc[:, drafter.width :]


def judged_as_lean(engine):
    """Drafts must be the lean drafter's picks. Each rank's rows are one block."""
    ranks = engine.setup.arguments.get("tensor_parallel_size", 1)
    blocks = torch.arange(VOCAB_SIZE).view(ranks, -1).tolist()
    reference = _Reference(engine.models.drafter, blocks, engine.device, ranks)
    return patch.object(engine.models, "drafter", reference)
