"""Conditions and references for an engine whose drafter is lean."""

import copy
from contextlib import contextmanager
from unittest.mock import patch

import torch

from tests.device.kit import checks
from tests.device.kit.targets import VOCAB_SIZE
from vllm_accel.backends.low_precision import round_weight


@contextmanager
def large_vocabulary(host):
    """At start-up: treat the tiny vocabulary as a large one, with its frequent tokens in blocks."""
    from vllm_accel.drafters.lean import kernels
    from vllm_accel.drafters.lean import lm_head as head

    choose = head.GreedyHead._choose_frequent_vocab

    def choose_and_note(self):
        blocks = choose(self)
        host.notes["blocks"] = blocks.tolist()
        return blocks

    patch.object(kernels, "BLOCK", 128).start()  # for good, since a reload reads it too
    with (
        patch.multiple(head, MIN_FREQUENT_VOCAB=0, FREQUENT_VOCAB_SHARE=3 / 4),
        patch.object(head.GreedyHead, "_choose_frequent_vocab", choose_and_note),
    ):
        yield


def head_only(host):
    """Lookup stays in the graphs, but no span can reach its threshold."""
    from vllm_accel.drafters.lookup.choice import THRESHOLD_OFFSET

    lookup = host.runner.speculator.lookup
    add_request = lookup.add_request

    def add_with_a_high_threshold(slot):
        add_request(slot)
        lookup._chooser.records[slot, THRESHOLD_OFFSET.value].fill_(1 << 20)

    return patch.object(lookup, "add_request", add_with_a_high_threshold)


@contextmanager
def reloaded(host):
    """Leave every copy stale, as if it were of other weights, and then reload the real ones."""
    speculator = host.runner.speculator
    with torch.inference_mode():
        weights = [weight for weight in speculator.model.parameters() if weight.dim() == 2]
        for weight in weights:
            weight.neg_()
        speculator.weights_changed()
        for weight in weights:
            weight.neg_()
    host.llm.collective_rpc("reload_weights")
    yield


def rounded(weight, device, bits=4, shards=1):
    """`weight` as the lean drafter keeps it. The NPU has 8 bits, and a scale for a shard's row."""
    bits, group = (8, weight.shape[1] // shards) if device.kind == "npu" else (bits, 128)
    whole_groups = torch.nn.functional.pad(weight, (0, -weight.shape[1] % group))
    codes, scales = round_weight(whole_groups.bfloat16(), bits, group)
    return (codes * scales.float().repeat_interleave(group, 1))[:, : weight.shape[1]]


def two_stage_scores(exact, approx, blocks, own, margin):
    """Scores [..., vocab] in which the lean LM head's pick is within `margin` of the best.

    That head scores exactly the best of each block by `approx`, and the tokens in the mask `own`.
    A near tie in `approx` lets any of the tied tokens stand for its block, so a pick need only
    beat the worst of them. A token also loses what it lacks to stand for its own block.
    """
    behind = torch.full_like(exact, torch.inf).masked_fill(own, 0)
    to_beat = exact.masked_fill(~own, -torch.inf).amax(-1, keepdim=True)
    for block in blocks:
        gaps = approx[..., block].amax(-1, keepdim=True) - approx[..., block]
        behind[..., block] = torch.minimum(behind[..., block], gaps)
        worst = exact[..., block].masked_fill(gaps > margin, torch.inf).amin(-1, keepdim=True)
        to_beat = torch.maximum(to_beat, worst)
    return torch.minimum(exact, to_beat - behind)


class LeanReference:
    """The kit's EAGLE drafter with rounded layers, which picks tokens as the lean LM head does.

    `blocks` lists the tokens in each block of the frequent vocabulary.
    """

    def __init__(self, full, blocks, device):
        self.full, self._blocks, self._rounded = full, blocks, copy.deepcopy(full)
        self.frequent = torch.isin(torch.arange(VOCAB_SIZE), torch.tensor(sum(blocks, [])))
        self._round_layers(self._rounded, device)
        # One pass gives the exact logits, and after them the approximate ones.
        both = torch.cat([full.head.weight, rounded(full.head.weight, device)])
        self._rounded.head.weight = torch.nn.Parameter(both, requires_grad=False)

    def _round_layers(self, drafter, device):
        drafter.fc.weight.data = rounded(drafter.fc.weight, device, bits=8)
        for layer in drafter.layer.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.data = rounded(layer.weight, device)

    def active(self, tokens):
        return self.frequent.index_fill(0, torch.tensor(tokens), True)

    def draft_logits(self, tokens, hidden_states, rounds):
        active = torch.stack([self.active(tokens[: round_.known]) for round_ in rounds])
        exact, approx = self._rounded.draft_logits(tokens, hidden_states, rounds).chunk(2, -1)
        margin = checks.TIE_MARGIN * exact.std(-1, keepdim=True)
        own = (active & ~self.frequent)[:, None]
        return two_stage_scores(exact, approx, self._blocks, own, margin)
