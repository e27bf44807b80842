"""What a round costs: a table measured at start-up, corrected by live rounds.

The table is timed on pad rows, so it lacks what real requests add: attention over their
context, recurrent state, expert routing, the scheduler. Live rounds measure that remainder.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

# depth -> (batch size, seconds), by rising size. A batch costs what the next size up does,
# and one beyond the last size cannot have that depth.
CostTable = dict[int, list[tuple[int, float]]]

# Live rounds count by the median of this many, which drops a stall of the host.
WINDOW = 5
# A longer stall can distort a whole window, and an overestimated depth would never be measured
# again. So a depth measured n times is trusted for only TRUST ** n windows of other depths.
TRUST = 6
# Real requests only add to the table's time. A round this far below it shows that something
# else used the device at start-up, and the table is then no guide at that load.
STALE_TABLE_RATIO = 0.9
# A round that the device ends sooner than this may be waiting for the host. Its remainder is then
# idle time, which a deeper round would fill, and it is as noisy as the host is.
SHORT_ROUND, SHORT_ROUND_WINDOW = 3e-3, 15
# A host is often slow for a whole window, so a short round's cost rises only this share of the
# way to each new measurement. It falls at once, since noise only adds time.
SHORT_ROUND_RISE = 0.15
# A sound table can be 15% above short rounds, and live rounds alone are too noisy to replace it.
SHORT_STALE_TABLE_RATIO = 0.75
# Stands for a round that the table knows nothing of. Live rounds then supply the whole cost.
NO_TIME = 1e-6


class Load(NamedTuple):
    requests: int
    context: int  # mean tokens in the cache for each

    @property
    def cell(self) -> tuple[int, int]:
        """Loads within 2x in requests and 4x in context share their measurements.

        A server that is full at 64 requests often has 63, so those two share theirs.
        """
        return (self.requests - 1).bit_length(), max(self.context, 128).bit_length() // 2


@dataclass
class _Cell:
    uses_table: bool = True
    remainders: dict[int, float] = field(default_factory=dict)  # depth -> seconds a request
    times_measured: Counter[int] = field(default_factory=Counter)
    trusted_for: dict[int, int] = field(default_factory=dict)  # depth -> windows
    measured_depth: int | None = None
    window_depth: int | None = None
    window: list[float] = field(default_factory=list)
    # requests -> depth -> seconds. Every step asks, and the answer holds until the next `add`.
    estimates: dict[int, dict[int, float]] = field(default_factory=dict)

    def remainder(self, depth: int) -> float:
        """Measured, or else the least that it can be, so that a promising depth gets tried."""
        if depth in self.remainders:
            return self.remainders[depth]
        # More tokens never cost less, and fewer save at most their share.
        bounds = (
            min(cost, cost * min(1, (depth + 1) / (d + 1))) for d, cost in self.remainders.items()
        )
        return max(bounds, default=0.0)

    def add(self, depth: int, measured: float) -> None:
        self.estimates.clear()
        if self.measured_depth == depth:
            # Contexts grew or shrank, which every depth would feel. Charging it to this one
            # alone would make the others look better and better.
            drift = measured - self.remainders[depth]
            self.remainders = {d: cost + drift for d, cost in self.remainders.items()}
        else:
            self.remainders[depth], self.measured_depth = measured, depth
            self.times_measured[depth] += 1
            self.trusted_for[depth] = TRUST ** self.times_measured[depth]
        for other in self.remainders.keys() - {depth}:
            self.trusted_for[other] -= 1
            if not self.trusted_for[other]:
                del self.remainders[other]


def _is_short(table_seconds: float) -> bool:
    return NO_TIME < table_seconds < SHORT_ROUND


def without_noise(table: CostTable) -> CostTable:
    """Noise only adds time, so no round costs more than a wider or deeper one was seen to."""
    points = [(depth, size, cost) for depth, row in table.items() for size, cost in row]
    return {
        depth: [
            (size, min(cost for d, s, cost in points if d >= depth and s >= size))
            for size, _ in row
        ]
        for depth, row in table.items()
    }


def _compute_bound_slope(table: CostTable) -> float:
    """What one more token costs in the widest rounds that were timed."""
    depth = max(table, key=lambda depth: table[depth][-1][0] * (depth + 1))
    widest, seconds = table[depth][-1]
    narrower, less = max((p for p in table[depth] if 2 * p[0] <= widest), default=(0, seconds))
    return (seconds - less) / ((widest - narrower) * (depth + 1))


class CostModel:
    def __init__(self, table: CostTable) -> None:
        self._table = without_noise(table)
        self._cells: dict[tuple[int, int], _Cell] = defaultdict(_Cell)
        self._seconds_per_token = _compute_bound_slope(self._table)

    def seconds_by_depth(self, load: Load) -> Mapping[int, float]:
        """The time of a round, for each depth that `load` can have."""
        cell = self._cells[load.cell]
        if load.requests not in cell.estimates:
            cell.estimates[load.requests] = self._estimate(cell, load)
        return cell.estimates[load.requests]

    def _estimate(self, cell: _Cell, load: Load) -> dict[int, float]:
        bases = {
            depth: base
            for depth in self._table
            if (base := self._base(cell, load.requests, depth)) is not None
        }
        seconds = {d: base + load.requests * cell.remainder(d) for d, base in bases.items()}
        short = {depth for depth, base in bases.items() if _is_short(base)}
        if measured := short & cell.remainders.keys():
            for depth in short - measured:
                nearest = min((abs(other - depth), other) for other in measured)[1]
                same_host_work = seconds[nearest] - bases[nearest] + bases[depth]
                if depth > nearest:  # The table may be too high, and then is so here too.
                    seconds[depth] = max(min(bases[depth], same_host_work), seconds[nearest])
                else:  # Little of the host's work follows the depth, except a grammar's masks.
                    seconds[depth] = (seconds[depth] + same_host_work) / 2
        return {depth: max(time, NO_TIME) for depth, time in seconds.items()}

    def saved_beside_a_prompt(self, requests: int, depth: int) -> float:
        """How much less a round costs in a step with a prompt, which is bound by compute.

        There the weights are read anyway, and each verified token adds its own arithmetic.
        """
        row, plain = self._table[depth], self._table.get(0, self._table[depth])
        drafting = row[0][1] - plain[0][1]
        seconds = row[min(bisect_left(row, (requests, 0.0)), len(row) - 1)][1]
        return max(0.0, seconds - drafting - self._seconds_per_token * requests * (depth + 1))

    def observe(self, load: Load, depth: int, seconds: float) -> None:
        """Add a round in which every request was decoding at `depth`."""
        cell = self._cells[load.cell]
        if (base := self._base(cell, load.requests, depth)) is None:
            return
        if cell.window_depth != depth:
            cell.window_depth, cell.window = depth, []
        cell.window.append((seconds - base) / load.requests)
        short = _is_short(base)
        if len(cell.window) < (SHORT_ROUND_WINDOW if short else WINDOW):
            return
        remainder, cell.window = median(cell.window), []
        stale_ratio = SHORT_STALE_TABLE_RATIO if short else STALE_TABLE_RATIO
        if base + remainder * load.requests < stale_ratio * base:
            cell = self._cells[load.cell] = _Cell(uses_table=False)
            remainder += base / load.requests
        elif short and (known := cell.remainders.get(depth, remainder)) < remainder:
            remainder = known + SHORT_ROUND_RISE * (remainder - known)
        cell.add(depth, remainder)

    def _base(self, cell: _Cell, requests: int, depth: int) -> float | None:
        row = self._table.get(depth, [])
        index = bisect_left(row, (requests, 0.0))
        if index == len(row):
            return None
        return row[index][1] if cell.uses_table else NO_TIME
