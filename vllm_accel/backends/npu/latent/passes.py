"""Splits the prompts of a step into passes that each expand a bounded number of cached rows."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Pass:
    """One attention call, for consecutive requests."""

    first_row: int  # of the batch
    first_token: int
    # Without this, the keys all precede the queries. The result is then merged into that of the
    # causal pass before it, which has the same one request.
    causal: bool = True
    query_lens: list[int] = field(default_factory=list)
    keys: list[range] = field(default_factory=list)  # the positions that each request reads

    @property
    def tokens(self) -> slice:
        return slice(self.first_token, self.first_token + sum(self.query_lens))

    def locate_keys(self, table_width: int, block_size: int) -> np.ndarray:
        """[2, num_keys]: each key's entry in the flattened block table, and its offset there."""
        positions = np.concatenate([np.arange(keys.start, keys.stop) for keys in self.keys])
        rows = self.first_row + np.repeat(np.arange(len(self.keys)), [*map(len, self.keys)])
        return np.stack([rows * table_width + positions // block_size, positions % block_size])


def plan_passes(
    query_lens: list[int], seq_lens: list[int], first_row: int, max_keys: int
) -> list[Pass]:
    """For the rows from `first_row` on. Only a query longer than `max_keys` exceeds that."""
    passes: list[Pass] = []
    token, room = sum(query_lens[:first_row]), 0
    for row in range(first_row, len(query_lens)):
        query_len, seq_len = query_lens[row], seq_lens[row]
        if seq_len > room:
            passes.append(Pass(row, token))
            room = max_keys
        start = max(0, seq_len - max(max_keys, query_len))
        passes[-1].query_lens.append(query_len)
        passes[-1].keys.append(range(start, seq_len))
        room -= seq_len
        for begin in range(0, start, max_keys):
            earlier = range(begin, min(begin + max_keys, start))
            passes.append(Pass(row, token, False, [query_len], [earlier]))
        token += query_len
    return passes
