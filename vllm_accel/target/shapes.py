"""Groups decode shapes that cost about the same, so that start-up tries one of each group."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable

Shape = tuple[int, int]  # rows, and tokens of each row

# Matmuls pad their tokens to one of these, and attention's share grows with the rows.
_TOKENS, _ROWS = (8, 16, 32, 64), (4, 16)


def group_shapes(shapes: Iterable[Shape]) -> dict[Shape, list[Shape]]:
    """Each group, under the member where a gain is least likely: most padding, then most rows."""
    groups = defaultdict(list)
    for rows, query_len in sorted(shapes, key=lambda shape: (shape[0] * shape[1], -shape[0])):
        key = bisect_left(_TOKENS, rows * query_len), bisect_left(_ROWS, rows)
        groups[key].append((rows, query_len))
    return {group[0]: group for group in groups.values()}
