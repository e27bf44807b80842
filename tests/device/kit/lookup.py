"""Lookup's rule in plain Python, and a way to hold an engine to it."""

import re
from collections import Counter, defaultdict
from contextlib import contextmanager
from unittest.mock import patch

WINDOW, MAX_NEAR = 12, 4


def compare(history, drafts, position):
    """The unbroken run, and the matches beyond it, before `position` and after `drafts`."""
    context = history + drafts
    reach = min(position, WINDOW + len(drafts))
    same = [history[position - i] == context[-i] >= 0 for i in range(1, reach + 1)]
    run = [*same, False].index(False)
    return min(run, WINDOW), min(sum(same) - run, MAX_NEAR)


def best_span(history, drafts, vocab_size):
    """The position that the next draft would be copied from, and its score."""
    last = (history + drafts)[-1]
    spans = [
        (*compare(history, drafts, position), position)
        for position in range(max(len(drafts), 1), len(history))
        if history[position - 1] == last and 0 <= history[position] < vocab_size
    ]
    if not spans:
        return None, None
    run, near, position = max(spans)
    oldest = min(at for length, _, at in spans if length == run)
    return position, 4 * run + 2 * near + 6 * (history[oldest] == history[position])


class Reference:
    def __init__(self, vocab_size):
        self.vocab_size, self.bar, self.form = vocab_size, 11, 7
        self._guess = None  # (position, token)
        self._regret = None  # (position, token, move of the bar)

    def revise(self, history, heads):
        """Returns the drafts, how many are the head's, and which of them a span decided."""
        if self._regret and history[self._regret[0]] == self._regret[1]:
            self.bar += self._regret[2]
        if self._guess:
            right = history[self._guess[0]] == self._guess[1]
            self.form = min(15, self.form + 1) if right else max(0, self.form - 1)
        self._guess = (len(history), heads[0]) if heads else None
        self._regret, decided = None, []
        bar = self.bar + 4 * max(0, self.form - 2)
        for step, head in enumerate(heads):
            position, score = best_span(history, heads[:step], self.vocab_size)
            decided.append(position is not None and score >= bar)
            if position is None or history[position] == head:
                continue
            if step == 0:
                rival = (head, 2) if decided[0] else (history[position], -1)
                self._regret = (len(history), *rival)
            if decided[step]:
                text, rest = history + heads[:step], len(heads) - step
                for offset in range(rest):
                    token = text[position + offset]
                    text.append(token if 0 <= token < self.vocab_size else text[position])
                return text[len(history) :], step, decided[:step] + [True] * rest
        return heads, len(heads), decided


@contextmanager
def heads_kept(host):
    """At start-up: have every graph keep what the lookup was given."""
    from vllm_accel.drafters.lookup.lookup import Lookup

    revise = Lookup.revise

    def keep_and_revise(lookup, step, *args):
        rows, k = step.drafts.shape
        if not hasattr(lookup, "heads"):  # The first call is a warm-up, outside any graph.
            lookup.heads = step.drafts.new_zeros(len(lookup.num_from_drafter()), k + 3)
        lookup.heads[:, 0].fill_(-1)
        lookup.heads[:rows, 0] = step.idx_mapping[:rows]
        lookup.heads[:rows, 1] = step.num_sampled
        lookup.heads[:rows, 2].fill_(step.depth)
        lookup.heads[:rows, 3:] = step.drafts
        revise(lookup, step, *args)

    patch.object(Lookup, "revise", keep_and_revise).start()
    yield


@contextmanager
def heads_noted(host):
    """Note for each request the (known tokens, head's drafts) of its steps, and the counts."""
    runner, steps, before = host.runner, [], host.report()["draft_sources"]
    states = runner.req_states

    def copy(_scheduled):
        tensors = (states.total_len.gpu, runner.speculator.lookup.heads)
        steps.append((dict(states.index_to_req_id), *(tensor.clone() for tensor in tensors)))

    host.after_step.append(copy)
    yield
    noted = host.notes["heads"] = defaultdict(list)
    for names, lengths, heads in steps:
        for slot, num_sampled, depth, *drafts in heads.tolist():
            if slot >= 0 and num_sampled:
                index = int(re.search(r"(?:^|ask)(\d+)", names[slot])[1])  # A server's are "ask0".
                noted[index].append((int(lengths[slot]), drafts[:depth]))
    host.notes["sources"] = Counter(
        {
            (source, name): count - before[source][name]
            for source, counts in host.report()["draft_sources"].items()
            for name, count in counts.items()
        }
    )


def check_drafts(run, vocab_size):
    """Each verified draft is what the rule makes of the head's. Returns them counted by source."""
    counts = Counter()
    for index, reply in enumerate(run.replies):
        reference, sequence = Reference(vocab_size), reply.sequence
        revised = {
            known: reference.revise(sequence[:known], heads)
            for known, heads in run.notes["heads"][index]
            if known <= len(sequence)
        }
        for round_ in reply.rounds:
            if round_.known not in revised:  # the host ran on past the reply's end
                counts["unjudged"] += len(round_.drafts)
                continue
            drafts, from_head, _ = revised[round_.known]
            assert round_.drafts == drafts[: len(round_.drafts)], f"{reply}: {round_}"
            for position in range(len(round_.drafts)):
                source = "head" if position < from_head else "lookup"
                counts[source, "drafts"] += 1
                counts[source, "accepted"] += position < round_.accepted
    return counts


def check_rule(run, vocab_size):
    """`check_drafts`, and the engine has counted each draft of a chain to its source."""
    counts = check_drafts(run, vocab_size)
    unjudged = counts.pop("unjudged", 0)
    reported = run.notes["sources"]
    assert counts <= reported, (counts, reported)
    assert reported["head", "drafts"] + reported["lookup", "drafts"] == (
        counts["head", "drafts"] + counts["lookup", "drafts"] + unjudged
    )
    return counts


def copied(history, count, vocab_size):
    """The drafts of lookup alone."""
    position, _ = best_span(history, [], vocab_size)
    span = history[-1 if position is None else position :]
    tokens = [span[step % len(span)] for step in range(count)]
    return [token if 0 <= token < vocab_size else 0 for token in tokens]
