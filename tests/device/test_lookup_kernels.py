"""Lookup's kernels against the rule in plain Python. No engine."""

import random
from collections import Counter

import pytest
import torch

from tests.device.kit.lookup import Reference

VOCAB_SIZE = 40
PLACEHOLDERS = (-200, -1, VOCAB_SIZE, 70_000)


@pytest.fixture(scope="module")
def where(device):
    if device.kind == "cuda":
        return torch.device("cuda")
    from vllm.platforms import current_platform

    current_platform.register_triton_kernel_overrides()
    backend = current_platform.device_backend()
    backend.set_up_process()
    return backend.open_device(0)


class Rig:
    """The tensors that a runner would hold. Like a runner, it leaves old tokens in a slot."""

    def __init__(self, where, slots, width, k, vocab_size=VOCAB_SIZE, sampled_drafts=False):
        from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache

        from vllm_accel.drafters.lookup.inputs import History
        from vllm_accel.drafters.lookup.lookup import Lookup

        self.where, self.k = where, k
        self._tokens = torch.zeros(slots, width, dtype=torch.int32)
        self._lengths = torch.zeros(slots, dtype=torch.int32)
        on_device = (tensor.to(where) for tensor in (self._tokens, self._lengths))
        self.history = History(*on_device, vocab_size)
        self.lookup = Lookup(self.history, k)
        self.temperature = torch.ones(slots, device=where)
        self.cache = None
        if sampled_drafts:
            self.cache = DraftLogitsCache(
                slots, k, vocab_size, dtype=torch.bfloat16, fill=1.0, device=where
            )

    def write(self, slot, tokens):
        self._tokens[slot, : len(tokens)] = torch.tensor(tokens)
        self._lengths[slot] = len(tokens)

    def revise(self, rows, depth):
        """`rows` holds (slot, sampled, rejected, the head's k drafts). Returns the drafts."""
        step = self._step(rows, depth)
        self.lookup.revise(step, self.temperature, self.cache)
        return step.drafts.tolist()

    def draft(self, rows, depth):
        step = self._step(rows, depth)
        self.lookup.draft(step)
        return step.drafts.tolist()

    def upload(self):
        self.history.tokens.copy_(self._tokens)
        self.history.lengths.copy_(self._lengths)

    def _step(self, rows, depth):
        from vllm_accel.drafters.lookup.inputs import Drafted

        self.upload()
        dtypes = (torch.int64, torch.int32, torch.int32, torch.int64)
        columns = zip(zip(*rows, strict=True), dtypes, strict=True)
        return Drafted(*(torch.tensor(c, dtype=d).to(self.where) for c, d in columns), depth)

    def add_with_a_weak_head(self, slot):
        """A new request, as it stands once its head has often been wrong."""
        from vllm_accel.drafters.lookup.choice import HEAD_STREAK, MIN_STREAK

        self.lookup.add_request(slot)
        self.lookup._chooser.records[slot, HEAD_STREAK.value].fill_(MIN_STREAK.value)

    def once(self, tokens, heads):
        self.add_with_a_weak_head(0)
        self.write(0, tokens)
        return self.revise([(0, 1, 0, heads)], len(heads))[0]


def repetitive(rng, length, placeholders=0):
    """Fresh tokens, copies of earlier spans and short loops. Placeholders come first."""
    letters = rng.choice([3, 8, VOCAB_SIZE])
    text = [rng.randrange(letters)]
    while len(text) < length:
        start = rng.choice([rng.randrange(len(text)), max(0, len(text) - rng.randint(1, 4))])
        for offset in range(rng.choice([0, 0, 2, 5, 20])):
            text.append(text[start + offset])
        text.append(rng.randrange(letters))
    for position in range(placeholders):
        if rng.random() < 0.1:
            text[position] = rng.choice(PLACEHOLDERS)
    return text[:length]


class Request:
    def __init__(self, rng, width):
        self.known = rng.choice([1, 2, rng.randint(1, width - 1), max(1, width - 40)])
        self.text = repetitive(rng, width, self.known)
        self.skill = rng.choice([0.3, 0.6, 0.95])  # of the head
        self.chunks_left = rng.randrange(2)
        self.reference = Reference(VOCAB_SIZE)
        self.drafts, self.from_head = [], 0

    def verify(self, counts):
        """Advance along the text. Returns how many tokens were sampled and rejected."""
        following = self.text[self.known : -1]
        same = [a == b for a, b in zip(self.drafts, following, strict=False)]
        accepted = [*same, False].index(False)
        for position in range(len(same)):
            source = "head" if position < self.from_head else "lookup"
            counts[source, "drafts"] += 1
            counts[source, "accepted"] += position < accepted
        self.known += accepted + 1
        return accepted + 1, len(same) - accepted

    def guess(self, rng, k):
        truth = (self.text + [0] * k)[self.known : self.known + k]
        return [token if rng.random() < self.skill else rng.randrange(8) for token in truth]


@pytest.mark.parametrize(("k", "width"), [(1, 48), (3, 64), (7, 2100)])
def test_random_traffic_follows_the_rule(where, device, k, width):
    """Depths change, slots are reused, requests sit steps out, and some rows are pads or chunks."""
    rng, slots = random.Random(k), 4
    rig = Rig(where, slots, width, k, sampled_drafts=True)
    rig.temperature[0] = 0
    requests, counts, bars = {}, Counter(), set()
    for _ in range(16 if device.simulated else 300):
        depth, rows, expected = rng.choice([k, k, rng.randint(0, k)]), [], []
        logits = torch.ones(slots, k, VOCAB_SIZE, dtype=torch.bfloat16)
        rig.cache.values.copy_(logits)
        for slot in rng.sample(range(-1, slots), slots):
            if slot < 0:
                rows.append((slot, 1, 0, [1] * k))
                expected.append([1] * k)
                continue
            if slot not in requests or requests[slot].known == width or rng.random() < 0.05:
                requests[slot] = Request(rng, width)
                if slot % 2:
                    rig.lookup.add_request(slot)
                else:
                    rig.add_with_a_weak_head(slot)
                    requests[slot].reference.form = 0
            request, verdict = requests[slot], (0, 0)
            drafts = heads = [1] * k
            if request.chunks_left:
                request.chunks_left -= 1
            else:
                verdict, heads = request.verify(counts), request.guess(rng, k)
                request.drafts, request.from_head, decided = request.reference.revise(
                    request.text[: request.known], heads[:depth]
                )
                drafts = request.drafts + heads[depth:]
                bars.add(request.reference.bar)
                for step in range(depth):
                    if decided[step] and slot != 0:
                        logits[slot, step] = -torch.inf
                        logits[slot, step, drafts[step]] = 0
            rig.write(slot, request.text[: request.known])
            rows.append((slot, *verdict, heads))
            expected.append(drafts)
        assert rig.revise(rows, depth) == expected, rows
        assert torch.equal(rig.cache.values.cpu(), logits), rows
    reported = rig.lookup.counts()
    assert {(s, name): reported[s][name] for s in reported for name in reported[s]} == counts
    assert min(counts.values()) > 0 and len(bars) > 1
    assert rig.lookup.earlier_counts() == {}
    torch.accelerator.synchronize()
    assert rig.lookup.earlier_counts() == reported


def test_a_span_replaces_the_head_or_extends_it(where):
    rig, text = Rig(where, 1, 64, 4), [1, 2, 3, 4, 5, 6, 7, 8, 20]
    assert rig.once([*text, 1, 2], [9, 9, 9, 9]) == [3, 4, 5, 6]
    assert rig.once([*text, 21], [2, 3, 9, 9]) == [2, 3, 4, 5]
    assert rig.once([*text, 21], [9, 9, 9, 9]) == [9, 9, 9, 9]


@pytest.mark.parametrize(("head_is_right", "draft"), [(True, 9), (False, 3)])
def test_a_short_span_overrules_a_head_only_once_it_has_proved_weak(where, head_is_right, draft):
    rig, text = Rig(where, 1, 64, 1), [1, 2, 3, 20]
    rig.lookup.add_request(0)
    for token in (21, 22, 23, 24, 25, 26, 1):
        rig.write(0, text)
        rig.revise([(0, 1, 0, [token if head_is_right else 30])], 1)
        text.append(token)
    rig.write(0, [*text, 2])
    assert rig.revise([(0, 2, 0, [9])], 1) == [[draft]]
    rig.lookup.add_request(0)
    assert rig.revise([(0, 1, 0, [9])], 1) == [[9]]


@pytest.mark.parametrize(("right_rounds", "draft"), [(2, 13), (9, 0)])
def test_no_span_overrules_a_head_that_has_long_been_right(where, right_rounds, draft):
    rig, text = Rig(where, 1, 64, 1), list(range(1, 14))
    rig.lookup.add_request(0)
    for token in [*range(20, 19 + right_rounds), 1]:
        rig.write(0, text)
        rig.revise([(0, 1, 0, [token])], 1)
        text.append(token)
    rig.write(0, [*text, *range(2, 13)])
    assert rig.revise([(0, 12, 0, [0])], 1) == [[draft]]


def test_a_loop_goes_on_past_the_end_of_the_history(where):
    rig = Rig(where, 1, 64, 5)
    assert rig.once([1, 2, 1, 2], [9] * 5) == [1, 2, 1, 2, 1]
    assert rig.once([1, 2, 3, 1], [2, 9, 9, 9, 9]) == [2, 3, 1, 2, 3]


@pytest.mark.parametrize("placeholder", PLACEHOLDERS)
def test_a_placeholder_is_never_drafted(where, placeholder):
    rig = Rig(where, 1, 64, 3)
    assert rig.once([1, 2, placeholder, 4, 1, 2], [9, 9, 9]) == [9, 9, 9]
    assert rig.once([1, 2, 3, placeholder, 4, 1, 2], [9, 9, 9]) == [3, 3, 4]


def test_nothing_comes_from_a_neighbour_or_from_the_slots_last_request(where):
    rig = Rig(where, 3, 8, 2)
    for slot in range(3):
        rig.add_with_a_weak_head(slot)
        rig.write(slot, [5, 6, 1, 2, 3, 4, 1, 2])
    rig.write(1, [1, 2])
    assert rig.revise([(1, 1, 0, [9, 9]), (2, 1, 0, [9, 9])], 2) == [[9, 9], [3, 4]]
    assert rig.once([1, 2, 7, 1, 2], [9, 9]) == [7, 1]


def test_a_span_is_found_anywhere_in_a_long_context(where):
    """It is long enough for each program to take several blocks."""
    rig = Rig(where, 1, 40_000, 2)
    for position in (1023, 34_000):
        text = [0] * 35_000 + [1, 2, 3]
        text[position - 3 : position + 2] = [1, 2, 3, 4, 5]
        assert rig.once(text, [9, 9]) == [4, 5]


def test_sampled_drafts_keep_the_targets_distribution(where, device):
    """Two drafts go through vLLM's rejection sampler. Only a first draft of 2 finds a span."""
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils

    rows, k, size = 64 if device.simulated else 20_000, 2, 8
    # The head seldom draws the span's 3, so its own q would have that accepted almost always.
    p = torch.tensor([[0.1, 0, 0.9, 0, 0, 0, 0, 0], *[[0.4, 0, 0, 0.2, 0.4, 0, 0, 0]] * 2])
    q = torch.tensor([[0.2, 0, 0.8, 0, 0, 0, 0, 0], [0.8, 0, 0, 0.1, 0.1, 0, 0, 0]])
    rig = Rig(where, rows, 8, k, size, sampled_drafts=True)
    rig.cache.values.copy_(q.log().expand(rows, k, size))
    heads = q.multinomial(rows, replacement=True, generator=torch.manual_seed(0)).T.tolist()
    for slot in range(rows):
        rig.add_with_a_weak_head(slot)
        rig.write(slot, [5, 1, 2, 3, 1])
    drafts = torch.tensor(rig.revise([(slot, 1, 0, heads[slot]) for slot in range(rows)], k))
    assert drafts[:, 1].eq(3)[drafts[:, 0] == 2].all() and drafts[:, 0].eq(0).any()

    slots, steps = torch.arange(rows), torch.arange(k + 1, dtype=torch.int32).repeat(rows)
    inputs = {
        "target_logits": p.log().repeat(rows, 1),
        "draft_sampled": torch.nn.functional.pad(drafts, (1, 0)).flatten().int(),
        "cu_num_logits": torch.arange(rows + 1, dtype=torch.int32) * (k + 1),
        "pos": steps.long(),
        "idx_mapping": slots,
        "expanded_idx_mapping": slots.repeat_interleave(k + 1),
        "expanded_local_pos": steps,
        "seed": slots,
    }
    sampled, counts = rejection_sampler_utils.rejection_sample(
        **{name: tensor.to(where) for name, tensor in inputs.items()},
        draft_logits_cache=rig.cache,
        temperature=rig.temperature,
        num_speculative_steps=k,
    )
    for step in range(k):
        drawn = sampled.cpu()[counts.cpu() > step, step]
        expected = len(drawn) * p[step]
        error = (expected * (1 - p[step])).sqrt()
        assert ((drawn.bincount(minlength=size) - expected).abs() <= 4.5 * error).all(), step
