"""Lookup's rule in plain Python, for one request."""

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
        self.vocab_size, self.bar = vocab_size, 11
        self._regret = None  # (position, token, move of the bar)

    def revise(self, history, heads):
        """Returns the drafts, how many are the head's, and which of them a span decided."""
        if self._regret and history[self._regret[0]] == self._regret[1]:
            self.bar += self._regret[2]
        self._regret, decided = None, []
        for step, head in enumerate(heads):
            position, score = best_span(history, heads[:step], self.vocab_size)
            decided.append(position is not None and score >= self.bar)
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
