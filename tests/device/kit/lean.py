"""Conditions and references for an engine whose drafter is lean."""

import copy
from contextlib import contextmanager
from unittest.mock import patch

import torch

from tests.device.kit import checks
from vllm_accel.backends.low_precision import round_weight

SPLIT_BY_INPUTS = ("o_proj", "down_proj")


@contextmanager
def small_blocks(host, size=128):
    """At start-up: split the LM head into several blocks, and note the tokens of each."""
    from vllm_accel.drafters.lean import greedy_head

    build = greedy_head.GreedyHead.__init__

    def build_and_note(self, *args):
        build(self, *args)
        host.notes["blocks"] = self._tokens[self._rows].tolist()

    with (
        patch.object(greedy_head, "BLOCK", size),
        patch.object(greedy_head.GreedyHead, "__init__", build_and_note),
    ):
        yield


@contextmanager
def head_rows_noted(host):
    """Note the rows of each pass through the lean LM head, outside graphs."""
    head = host.runner.speculator.greedy_head
    with patch.object(head, "block_bests", wraps=head.block_bests) as calls:
        yield
    host.notes["head_rows"] = [len(call.args[0]) for call in calls.call_args_list]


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


@contextmanager
def stale_copy(host):
    """A fault to plant: the copy of one layer's weight has half its values."""
    speculator = host.runner.speculator
    weight = speculator.model.model.layers[0].mlp.down_proj.weight
    with torch.inference_mode():
        weight.mul_(0.5)
        speculator.weights_changed()
        weight.mul_(2)
    yield
    speculator.weights_changed()


def rounded(weight, device, bits=4, shards=1, dtype=torch.bfloat16):
    """`weight` as the lean drafter keeps it, on `shards` ranks that each have some of its inputs.

    The NPU has 8 bits, and one scale for a row.
    """
    if shards > 1:
        parts = weight.chunk(shards, 1)
        return torch.cat([rounded(part, device, bits, dtype=dtype) for part in parts], 1)
    bits, group = (8, weight.shape[1]) if device.kind == "npu" else (bits, 128)
    whole_groups = torch.nn.functional.pad(weight, (0, -weight.shape[1] % group))
    codes, scales = round_weight(whole_groups.to(dtype), bits, group)
    return (codes * scales.float().repeat_interleave(group, 1))[:, : weight.shape[1]]


def round_projections(layers, device, ranks=1):
    """Round the weights of a decoder's layers in place. Routers and routed experts keep theirs."""
    for name, layer in layers.named_modules():
        if isinstance(layer, torch.nn.Linear) and name.endswith("_proj"):
            shards = ranks if name.endswith(SPLIT_BY_INPUTS) else 1
            layer.weight.data = rounded(layer.weight, device, shards=shards)


def two_stage_scores(exact, approx, blocks, margin, picks=1):
    """Scores [..., vocab] in which the lean LM head's best `picks` are within `margin` of the best.

    That head scores exactly the best of each block by `approx`.
    A near tie in `approx` lets any of the tied tokens stand for its block, so a pick need only
    beat the worst of them. A token also loses what it lacks to stand for its own block.
    """
    behind = torch.full_like(exact, torch.inf)
    rivals = []
    for block in blocks:
        gaps = approx[..., block].amax(-1, keepdim=True) - approx[..., block]
        behind[..., block] = torch.minimum(behind[..., block], gaps)
        rivals.append(exact[..., block].masked_fill(gaps > margin, torch.inf).amin(-1))
    to_beat = torch.stack(rivals, -1).topk(picks).values[..., -1:]
    return torch.minimum(exact, to_beat - behind)


class LeanReference:
    """An EAGLE drafter of the kit with rounded layers, which picks as the lean LM head does.

    `blocks` lists the tokens in each block of the LM head.
    """

    def __init__(self, full, blocks, device):
        self.full, self._blocks, self._exact = full, blocks, copy.deepcopy(full)
        self._round_layers(self._exact, device)
        self._approx = copy.deepcopy(self._exact)
        self._approx.head.weight.data = rounded(full.head.weight, device)

    def _round_layers(self, drafter, device):
        drafter.fc.weight.data = rounded(drafter.fc.weight, device, bits=8)
        round_projections(drafter.layer, device)

    def draft_logits(self, tokens, hidden_states, rounds, picks=None):
        """For a tree, `picks` says how many tokens the drafter gave after each round's drafts."""
        exact = self._exact.draft_logits(tokens, hidden_states, rounds)
        approx = self._approx.draft_logits(tokens, hidden_states, rounds)
        known = exact[0, 0].isfinite()  # EAGLE-3 has no rows for some tokens.
        margins = checks.TIE_MARGIN * exact[..., known].std(-1, keepdim=True)
        scores = []
        for index, margin in enumerate(margins):
            count = picks[index] if picks else 1
            scores.append(
                two_stage_scores(exact[index], approx[index], self._blocks, margin, count)
            )
        return torch.stack(scores)
