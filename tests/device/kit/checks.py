"""The three things to check in a run: its text, its drafts, and that graphs were replayed.

Verification hides a broken drafter, so right text alone proves little. Tokens and drafts are
judged by fp32 models that are fed the engine's own choices, so a tie that fell the other way
does not spoil the comparison of what follows it.
"""

from collections import Counter, defaultdict
from dataclasses import replace

import torch

from tests.device.kit.targets import VOCAB_SIZE

# A choice may fall short of the best logit by this many standard deviations of the logits.
# Rounding to bf16 costs the tiny models up to 0.03; a wrong length typically costs over 0.3.
TIE_MARGIN = 0.08
# A correct sampler strays this many standard errors about once in 100,000 checks.
Z_LIMIT = 4.5

# These force or forbid tokens by rules of their own, so their tests check the reply itself.
FORCING = {"structured_outputs", "bad_words", "min_tokens", "thinking_token_budget"}

ROUND = {"round": "full"}
EAGER_SAMPLER = {"round": "piecewise"}
MANAGERS = {"target": "full", "draft_prefill": "full", "draft_decode": "full"}
PIECEWISE = {"target": "piecewise", "draft_prefill": "piecewise"}
EAGER = {"target": "eager", "draft_prefill": "eager", "draft_decode": "eager"}
EAGER_DRAFTER = EAGER | {"target": "full"}


def check_run(models, run, steady, mixed):
    faults = []
    for index, reply in enumerate(run.replies):
        if reply.tokens:
            logits, hidden_states = models.forward(reply)
            faults += _worst("text", reply, text_faults(reply, logits, models.tie_margin))
            drafted = _before_lookup(reply, run.notes.get("heads", {}).get(index))
            faults += _worst("drafts", reply, _draft_faults(models, drafted, hidden_states))
            faults += _worst("acceptance", reply, _acceptance_faults(reply))
        faults += _worst("length", reply, _length_faults(reply))
    faults += _path_faults(run, steady, mixed)
    if models.drafter:
        faults += _rate_faults(run)
    steps = "\n".join(f"  {'steady' if s.steady else 'mixed '} {s}" for s in run.steps[:30])
    summary = f"fallbacks: {dict(run.fallbacks)}; first drafts accepted: {run.acceptance:.0%}"
    if faults:
        raise AssertionError("\n".join([*faults, summary, steps]))


def _worst(kind, reply, faults):
    faults = list(faults)
    head = [f"wrong {kind} in {len(faults)} places, for {reply}:"] if faults else []
    return head + [f"  {fault}" for fault in faults[:3]]


def _spread(logits):
    return logits[logits.isfinite()].std().item()


def _shortfall(logits, token):
    return (logits.max() - logits[token]).item() / _spread(logits)


def _rows(reply, logits):
    """The logits that chose each token of the reply."""
    return logits[len(reply.ask.prompt) - 1 : -1]


def distribution(logits, sampling):
    """What a request should sample from: temperature, then top-k, then top-p."""
    scores = logits / sampling["temperature"]
    if top_k := sampling.get("top_k"):
        scores = scores.masked_fill(scores < scores.topk(top_k).values[-1], -torch.inf)
    probs = scores.softmax(-1)
    ranked = probs.sort(descending=True).values
    inside = ranked.cumsum(0) - ranked < sampling.get("top_p", 1.0)
    probs = probs.masked_fill(probs < ranked[inside][-1], 0)
    return probs / probs.sum()


def _processed(row, ask, earlier):
    """The logits after the request's bias, allow-list and penalties, in vLLM's order."""
    sampling, row = ask.sampling, row.clone()
    for biased, bias in sampling.get("logit_bias", {}).items():
        row[biased] += bias
    if allowed := sampling.get("allowed_token_ids"):
        row[[token for token in range(len(row)) if token not in allowed]] = -torch.inf
    if penalty := sampling.get("repetition_penalty"):
        seen = sorted({*ask.prompt, *earlier})
        row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
    for token, count in Counter(earlier).items():
        row[token] -= sampling.get("presence_penalty", 0.0)
        row[token] -= sampling.get("frequency_penalty", 0.0) * count
    return row


def text_faults(reply, logits, margin=TIE_MARGIN):
    sampling = reply.ask.sampling
    if sampling.keys() & FORCING:
        return
    for index, (token, row) in enumerate(zip(reply.tokens, _rows(reply, logits), strict=True)):
        spread, row = _spread(row), _processed(row, reply.ask, reply.tokens[:index])
        shortfall = (row.max() - row[token]).item() / spread
        if not reply.ask.temperature:
            if shortfall > margin:
                yield (
                    f"token {index} is {token}, {shortfall:.2f} deviations below the target's "
                    f"{row.argmax()}, {_origin(reply, index)}"
                )
        elif "top_k" in sampling or "top_p" in sampling:
            # Rounding moves the edge of the nucleus as well as the token.
            row[token] += margin * spread
            loose = sampling | {"top_p": sampling.get("top_p", 1.0) + 0.05}
            if not distribution(row, loose)[token]:
                rank = (row > row[token]).sum()
                yield f"token {index} has rank {rank}, beyond top-k/p, {_origin(reply, index)}"


def _origin(reply, index):
    position = len(reply.ask.prompt) + index
    rounds = [r for r in reply.rounds if r.known <= position <= r.known + r.accepted]
    return f"from {rounds[0].step}" if rounds else "from a step with no drafts"


def _finished_rounds(reply):
    """The host runs ahead, so it may verify drafts for a request that has already ended."""
    return [round_ for round_ in reply.rounds if round_.known < len(reply.sequence)]


def _before_lookup(reply, heads):
    """`reply` with the drafter's own drafts, if `lookup.heads_noted` has kept them as `heads`."""
    if heads is None:
        return reply
    by_known = dict(heads)
    rounds = [
        replace(round_, drafts=by_known[round_.known][: len(round_.drafts)])
        for round_ in _finished_rounds(reply)
    ]
    return replace(reply, rounds=rounds)


def _draft_faults(models, reply, hidden_states):
    rounds = _finished_rounds(reply)
    if not (rounds and models.drafter) or (models.samples_drafts and reply.ask.temperature):
        return
    if strays := [r for r in rounds if not all(0 <= d < VOCAB_SIZE for d in r.drafts)]:
        yield f"drafts {strays[0].drafts} are no tokens, in {strays[0].step}"
        return
    logits = models.drafter.draft_logits(reply.sequence, hidden_states, rounds)
    for round_, rows in zip(rounds, logits, strict=True):
        for depth, (draft, row) in enumerate(zip(round_.drafts, rows, strict=False)):
            if (shortfall := _shortfall(row, draft)) > models.draft_tie_margin:
                yield (
                    f"draft {depth} after {round_.known} tokens is {draft}, {shortfall:.2f} "
                    f"deviations below the eager drafter's {row.argmax()}, verified in "
                    f"{round_.step} and so drafted before it"
                )


def _acceptance_faults(reply):
    """The accepted drafts are exactly those that the reply goes on with."""
    if "structured_outputs" in reply.ask.sampling:  # a draft that breaks the grammar cuts the rest
        return
    for round_ in _finished_rounds(reply):
        following = reply.sequence[round_.known : round_.known + len(round_.drafts)]
        same = [draft == token for draft, token in zip(round_.drafts, following, strict=False)]
        if min(round_.accepted, len(following)) != [*same, False].index(False):
            yield (
                f"{round_.accepted} of drafts {round_.drafts} were accepted in {round_.step}, "
                f"but the reply goes on {following}"
            )


def _length_faults(reply):
    ask = reply.ask
    whole = ask.abort is None and ask.sampling.get("ignore_eos", True)
    if whole and len(reply.tokens) != ask.max_tokens:
        yield f"{len(reply.tokens)} tokens, not {ask.max_tokens}; ended by {reply.finish_reason}"


def _rate_faults(run):
    """Guards the checks themselves: they need drafts that are accepted and drafts that are not."""
    rounds = [r for reply in run.replies if not reply.ask.temperature for r in reply.rounds]
    accepted = sum(round_.accepted > 0 for round_ in rounds)
    if not run.rounds and all(step.depth for step in run.steps):
        yield "no drafts were verified"
    elif len(rounds) >= 30 and not 0.15 * len(rounds) < accepted < len(rounds):
        yield f"the first draft was accepted in {accepted} of {len(rounds)} greedy rounds"


def _path_faults(run, steady, mixed):
    def within(paths, *ways):
        return paths and all(any(pair in way.items() for way in ways) for pair in paths.items())

    # A step that is not steady can still be uniform, and then fits the managers' full graphs.
    uniform = [*steady, *[MANAGERS] * (ROUND in steady or EAGER_SAMPLER in steady)]
    for step in run.steps:
        if step.steady and not any(within(step.paths, way) for way in steady):
            yield f"wrong graphs: steady {step} should have run as one of {steady}"
        if not step.steady and not within(step.paths, mixed, *uniform):
            yield f"wrong graphs: mixed {step} should have run as {mixed}"
    for way in steady:
        # A step skips the draft passes that it does not need, but the deepest needs them all.
        roles = min(len(way), 1 + max(step.depth for step in run.steps))
        if not any(s.steady and within(s.paths, way) and len(s.paths) >= roles for s in run.steps):
            yield f"wrong graphs: no steady step ran as {way}"


def check_distribution(models, replies):
    """Each token is a draw from a known distribution, so their deviations must sum to noise.

    The drawn token's logit shows a wrong temperature or cut-off. How often the best token is
    drawn shows drafts that are accepted too often or too seldom.
    """
    totals = defaultdict(lambda: torch.zeros(3, dtype=torch.float64))
    for reply in replies:
        sampling = {key: value for key, value in reply.ask.sampling.items() if key != "seed"}
        rows = _rows(reply, models.forward(reply)[0])
        for token, row in zip(reply.tokens, rows, strict=True):
            probs = distribution(row, sampling)
            for name, score in (("logit", row), ("best token", (row == row.max()).float())):
                mean = probs @ score
                variance = probs @ (score - mean) ** 2
                totals[f"{name} at {sampling}"] += torch.tensor([score[token] - mean, variance, 1])
    z_scores = {
        f"{name}, {draws:.0f} draws": round(float(excess / variance**0.5), 1)
        for name, (excess, variance, draws) in totals.items()
    }
    assert max(map(abs, z_scores.values())) < Z_LIMIT, f"wrong distribution: {z_scores}"


def check_same_rounds(first, second):
    """Two runs of the same requests draft and accept alike, until a tie parts a request's ways."""
    alike, partings = 0, []
    for one, other in zip(first.replies, second.replies, strict=True):
        for a, b in zip(_finished_rounds(one), _finished_rounds(other), strict=False):
            end = a.known + 1
            if (one.sequence[:end], a.drafts, a.accepted) != (
                other.sequence[:end],
                b.drafts,
                b.accepted,
            ):
                partings.append(f"{one}: {a} against {b}")
                break
            alike += 1
    assert alike > 2 * len(partings), "\n".join([f"only {alike} rounds are alike", *partings])
