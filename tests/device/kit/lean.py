"""Conditions and references for an engine whose drafter is lean."""

import copy
from contextlib import contextmanager
from unittest.mock import patch

import torch

from tests.device.kit import checks
from tests.device.kit.targets import VOCAB_SIZE
from vllm_accel.backends.low_precision import round_weight

SPLIT_BY_INPUTS = ("o_proj", "down_proj")


@contextmanager
def small_blocks(host):
    """At start-up: split the LM head into several blocks, and note the tokens of each."""
    from vllm_accel.drafters.lean import kernels
    from vllm_accel.drafters.lean.lm_head import GreedyHead

    choose = GreedyHead._choose_frequent_vocab

    def choose_and_note(self):
        blocks = choose(self)
        host.notes["blocks"] = self._tokens[blocks].tolist()
        return blocks

    patch.object(kernels, "BLOCK", 128).start()  # for good, since a reload reads it too
    with patch.object(GreedyHead, "_choose_frequent_vocab", choose_and_note):
        yield


@contextmanager
def large_vocabulary(host):
    """At start-up: treat the tiny vocabulary as a large one, with its frequent tokens in blocks."""
    from vllm_accel.drafters.lean import lm_head as head

    with small_blocks(host), patch.multiple(head, MIN_FREQUENT_VOCAB=0, FREQUENT_VOCAB_SHARE=3 / 4):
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


def two_stage_scores(exact, approx, blocks, own, margin, picks=1):
    """Scores [..., vocab] in which the lean LM head's best `picks` are within `margin` of the best.

    That head scores exactly the best of each block by `approx`, and the tokens in the mask `own`.
    A near tie in `approx` lets any of the tied tokens stand for its block, so a pick need only
    beat the worst of them. A token also loses what it lacks to stand for its own block.
    """
    behind = torch.full_like(exact, torch.inf).masked_fill(own, 0)
    rivals = [exact.masked_fill(~own, -torch.inf).amax(-1)]
    for block in blocks:
        gaps = approx[..., block].amax(-1, keepdim=True) - approx[..., block]
        behind[..., block] = torch.minimum(behind[..., block], gaps)
        rivals.append(exact[..., block].masked_fill(gaps > margin, torch.inf).amin(-1))
    to_beat = torch.stack(rivals, -1).topk(picks).values[..., -1:]
    return torch.minimum(exact, to_beat - behind)


class LeanReference:
    """An EAGLE drafter of the kit with rounded layers, which picks as the lean LM head does.

    `blocks` lists the tokens in each block of the frequent vocabulary.
    """

    def __init__(self, full, blocks, device):
        self.full, self._blocks, self._exact = full, blocks, copy.deepcopy(full)
        self.frequent = torch.isin(torch.arange(VOCAB_SIZE), torch.tensor(sum(blocks, [])))
        self._round_layers(self._exact, device)
        self._approx = copy.deepcopy(self._exact)
        self._approx.head.weight.data = rounded(full.head.weight, device)

    def _round_layers(self, drafter, device):
        drafter.fc.weight.data = rounded(drafter.fc.weight, device, bits=8)
        round_projections(drafter.layer, device)

    def active(self, tokens):
        return self.frequent.index_fill(0, torch.tensor(tokens), True)

    def draft_logits(self, tokens, hidden_states, rounds, picks=None):
        """For a tree, `picks` says how many tokens the drafter gave after each round's drafts."""
        exact = self._exact.draft_logits(tokens, hidden_states, rounds)
        approx = self._approx.draft_logits(tokens, hidden_states, rounds)
        known = exact[0, 0].isfinite()  # EAGLE-3 has no rows for some tokens.
        margins = checks.TIE_MARGIN * exact[..., known].std(-1, keepdim=True)
        scores = []
        for index, round_ in enumerate(rounds):
            own = self.active(tokens[: round_.known]) & ~self.frequent & known
            count = picks[index] if picks else 1
            scores.append(
                two_stage_scores(
                    exact[index], approx[index], self._blocks, own, margins[index], count
                )
            )
        return torch.stack(scores)
