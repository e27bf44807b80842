"""Conditions and references for an engine whose drafter is lean."""

import copy
from contextlib import contextmanager
from unittest.mock import patch

import torch

from tests.device.kit.targets import VOCAB_SIZE
from vllm_accel.backends.low_precision import round_weight


@contextmanager
def large_vocabulary(host):
    """At start-up: treat the tiny vocabulary as a large one, with a core in several blocks."""
    from vllm_accel.worker.v2.spec_decode.lean import kernels
    from vllm_accel.worker.v2.spec_decode.lean import lm_head as head

    choose = head.GreedyHead._choose_frequent_vocab

    def choose_and_note(self):
        core = choose(self)
        host.notes["core"] = core.flatten().tolist()
        return core

    patch.object(kernels, "BLOCK", 128).start()  # for good, since a reload reads it too
    with (
        patch.multiple(head, MIN_FREQUENT_VOCAB=0, FREQUENT_VOCAB_SHARE=3 / 4),
        patch.object(head.GreedyHead, "_choose_frequent_vocab", choose_and_note),
    ):
        yield


def head_only(host):
    """Lookup stays in the graphs, but no span can reach its bar."""
    from vllm_accel.worker.v2.spec_decode.lookup.choice import THRESHOLD_OFFSET

    lookup = host.runner.speculator.lookup
    add_request = lookup.add_request

    def add_with_a_high_bar(slot):
        add_request(slot)
        lookup._chooser.records[slot, THRESHOLD_OFFSET.value].fill_(1 << 20)

    return patch.object(lookup, "add_request", add_with_a_high_bar)


@contextmanager
def reloaded(host):
    """Leave every copy stale, as if it were of other weights, and then reload the real ones."""
    speculator = host.runner.speculator
    with torch.inference_mode():
        weights = [weight for weight in speculator.model.parameters() if weight.dim() == 2]
        for weight in weights:
            weight.neg_()
        speculator.refresh_copies()
        for weight in weights:
            weight.neg_()
    host.llm.collective_rpc("reload_weights")
    yield


class LeanReference:
    """The kit's EAGLE drafter with rounded layers, blind to tokens outside its active set."""

    def __init__(self, full, core, device):
        self.full, self._rounded = full, copy.deepcopy(full)
        self.core = torch.isin(torch.arange(VOCAB_SIZE), torch.tensor(core))
        for layer in (self._rounded.fc, *self._rounded.layer.modules()):
            if isinstance(layer, torch.nn.Linear):
                bits = 8 if device.kind == "npu" or layer is self._rounded.fc else 4
                group = layer.in_features if device.kind == "npu" else 128
                codes, scales = round_weight(layer.weight.bfloat16(), bits, group)
                layer.weight.data = codes * scales.float().repeat_interleave(group, 1)

    def active(self, tokens):
        return self.core.index_fill(0, torch.tensor(tokens), True)

    def draft_logits(self, tokens, hidden_states, rounds):
        active = torch.stack([self.active(tokens[: round_.known]) for round_ in rounds])
        logits = self._rounded.draft_logits(tokens, hidden_states, rounds)
        return logits.masked_fill(~active[:, None], -torch.inf)
