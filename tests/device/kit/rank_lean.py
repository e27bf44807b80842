"""The lean drafter over several ranks: each rounds its own shards, and has a core of its own."""

import copy
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch

from tests.device.kit import checks
from tests.device.kit.lean import LeanReference
from tests.device.kit.targets import VOCAB_SIZE
from vllm_accel.backends.low_precision import round_weight

WORKER = "tests.device.kit.rank_worker.LargeVocabularyWorker"
LEAN = {"lean_drafter": True, "lookup": True}
# For drafts only. On CUDA, rivals in one block of the core are told apart by 4-bit scores.
MARGINS = {"npu": checks.TIE_MARGIN, "cuda": 0.55}
SPLIT_BY_INPUTS = ("o_proj", "down_proj")


def core_noted(host):
    head = host.runner.speculator.greedy_head
    host.notes["core"] = head._tokens[head._frequent_vocab.flatten()].tolist()
    return nullcontext()


class _Reference(LeanReference):
    """For Qwen3.5's MTP head."""

    def __init__(self, full, core, device, ranks):
        self._rounded = copy.deepcopy(full)
        self.core = torch.isin(torch.arange(VOCAB_SIZE), torch.tensor(list(core)))

        def rounded(weight, bits, shards=1):
            bits, group = (8, weight.shape[1] // shards) if device.kind == "npu" else (bits, 128)
            codes, scales = round_weight(weight.bfloat16(), bits, group)
            return codes * scales.float().repeat_interleave(group, 1)

        for name, layer in self._rounded.layer.named_modules():
            if isinstance(layer, torch.nn.Linear) and name.endswith("_proj"):
                shards = ranks if name.endswith(SPLIT_BY_INPUTS) else 1
                layer.weight.data = rounded(layer.weight, 4, shards)
        fc = rounded(full.export()[1]["mtp.fc.weight"], 8)
        self._rounded.mix.weight.data = fc[:, full.width :]


@contextmanager
def judged_as_lean(engine, core=range(VOCAB_SIZE)):
    """Drafts must be the rounded drafter's best among `core` and the request's own tokens."""
    ranks = engine.setup.arguments.get("tensor_parallel_size", 1)
    reference = _Reference(engine.models.drafter, core, engine.device, ranks)
    with (
        patch.object(engine.models, "drafter", reference),
        patch.object(checks, "TIE_MARGIN", MARGINS[engine.device.kind]),
    ):
        yield


def drafts_unjudged():
    return patch.multiple(checks, _draft_faults=lambda *_: [], _rate_faults=lambda _: [])
