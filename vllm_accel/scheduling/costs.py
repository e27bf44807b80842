"""What a round costs: the longer of the device's time and the host's.

The device's time comes from a table that is measured at start-up. The table is timed on pad rows,
so it lacks what real requests add: attention over their context, recurrent state and expert
routing. Live rounds measure that remainder.

The host prepares a step while the device runs the one before, and its work hardly depends on the
drafts. So it sets one floor under every shape. A slow host then raises that floor, and is not
mistaken for the cost of the shape that happened to run.
"""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from vllm_accel.scheduling.shape import NO_DRAFTS, DraftShape

# shape -> (batch size, seconds), by rising size. A batch costs what the next size up does,
# and one beyond the last size cannot have that shape.
CostTable = dict[DraftShape, list[tuple[int, float]]]

# The device's time is the median of this many live rounds, which drops a stall.
WINDOW = 5
# The host's floor is the lower quartile of this many, so that its slow spells change no shape.
FLOOR_ROUNDS = 128
# A long stall can distort a whole window, and an overestimated shape would never be measured
# again. So a shape measured n times is trusted for only TRUST ** n windows of other shapes.
TRUST = 6
# A round this far below the table shows that something else used the device at start-up, and the
# table is then no guide at that load. A sound table can be 15% high, as it includes the launch.
STALE_TABLE_RATIO = 0.75
# Where the host's time cannot be measured, a round that is shorter than this may be waiting for
# it. Such a round's cost falls at once, and rises only this share of the way to a measurement.
SHORT_ROUND, SHORT_ROUND_RISE = 3e-3, 0.05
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
class _Window:
    """The latest rounds of one shape."""

    shape: DraftShape
    remainders: list[float] = field(default_factory=list)
    device_bound: bool = True  # whether the host waited for every one


@dataclass
class _Cell:
    uses_table: bool = True
    # The device's seconds for each request, beyond the table's.
    remainders: dict[DraftShape, float] = field(default_factory=dict)
    times_measured: Counter[DraftShape] = field(default_factory=Counter)
    trusted_for: dict[DraftShape, int] = field(default_factory=dict)  # in windows
    measured_shape: DraftShape | None = None
    window: _Window | None = None
    timed: set[DraftShape] = field(default_factory=set)  # those that have filled a window
    host_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=FLOOR_ROUNDS))
    hides_host: bool = False  # whether the remainders may be the host's time
    # By the number of requests. Every step asks, and the answer holds until a window is full.
    estimates: dict[int, dict[DraftShape, float]] = field(default_factory=dict)

    def host_floor(self) -> float:
        seconds = sorted(self.host_seconds) or [0.0]
        return max(seconds[len(seconds) // 4], NO_TIME)

    def remainder(self, shape: DraftShape) -> float:
        """Measured, or else the least that it can be, so that a promising shape gets tried."""
        if shape in self.remainders:
            return self.remainders[shape]
        # More tokens never cost less, and fewer save at most their share.
        bounds = (
            min(cost, cost * min(1, (shape.nodes + 1) / (other.nodes + 1)))
            for other, cost in self.remainders.items()
        )
        return max(bounds, default=0.0)

    def add(self, shape: DraftShape, measured: float) -> None:
        if self.measured_shape == shape and shape in self.remainders:
            # Contexts grew or shrank, which every shape would feel. Charging it to this one
            # alone would make the others look better and better.
            drift = measured - self.remainders[shape]
            self.remainders = {other: cost + drift for other, cost in self.remainders.items()}
        else:
            self.remainders[shape], self.measured_shape = measured, shape
            self.times_measured[shape] += 1
            self.trusted_for[shape] = TRUST ** self.times_measured[shape]

    def end_window(self, shape: DraftShape) -> None:
        self.window = None
        self.timed.add(shape)
        for other in self.remainders.keys() - {shape}:
            self.trusted_for[other] -= 1
            if not self.trusted_for[other]:
                del self.remainders[other]


def without_noise(table: CostTable) -> CostTable:
    """Noise only adds time, so no round costs more than a wider or deeper one was seen to."""
    points = [(shape, size, cost) for shape, row in table.items() for size, cost in row]
    return {
        shape: [
            (size, min(cost for other, wider, cost in points if other >= shape and wider >= size))
            for size, _ in row
        ]
        for shape, row in sorted(table.items())
    }


def _compute_bound_slope(table: CostTable) -> float:
    """What one more token costs in the widest rounds that were timed."""
    shape = max(table, key=lambda shape: table[shape][-1][0] * (shape.nodes + 1))
    widest, seconds = table[shape][-1]
    narrower, less = max((p for p in table[shape] if 2 * p[0] <= widest), default=(0, seconds))
    return (seconds - less) / ((widest - narrower) * (shape.nodes + 1))


class CostModel:
    def __init__(self, table: CostTable) -> None:
        self._table = without_noise(table)
        self._cells: dict[tuple[int, int], _Cell] = defaultdict(_Cell)
        self._seconds_per_token = _compute_bound_slope(self._table)
        self.last_timed: DraftShape | None = None  # the shape of the latest full window

    def seconds_by_shape(self, load: Load) -> Mapping[DraftShape, float]:
        """The time of a round, for each shape that `load` can have, from the cheapest shape."""
        cell = self._cells[load.cell]
        if load.requests not in cell.estimates:
            cell.estimates[load.requests] = self._estimate(cell, load)
        return cell.estimates[load.requests]

    def _nearest_measured(self, load: Load) -> _Cell:
        """The load's own cell, or else the nearest one with as many requests and shorter contexts.

        On a full server nearly every step has a prompt, so its own cell may never be timed. Shorter
        contexts cost no more, so their remainders are a lower bound.
        """
        size, context = load.cell
        own = self._cells[load.cell]
        shorter = (self._cells.get((size, each)) for each in range(context, 0, -1))
        alike = (cell for cell in shorter if cell and cell.uses_table == own.uses_table)
        return next((cell for cell in alike if cell.remainders), own)

    def _estimate(self, cell: _Cell, load: Load) -> dict[DraftShape, float]:
        requests, measured = load.requests, self._nearest_measured(load)
        floor, seconds = cell.host_floor(), {}
        smaller_took = None  # the last shape so far that was measured
        for shape in self._table:
            if (base := self._base(cell, requests, shape)) is None:
                continue
            seconds[shape] = max(base + requests * measured.remainder(shape), floor)
            if shape in cell.remainders:
                smaller_took = seconds[shape]
            elif cell.hides_host and smaller_took:  # More drafts may fill the device's idle time.
                seconds[shape] = min(seconds[shape], max(base, smaller_took))
        return seconds

    def was_timed(self, load: Load, shape: DraftShape) -> bool:
        """Whether live rounds of `shape` have ever been timed at such a load."""
        return shape in self._cells[load.cell].timed

    def saved_beside_a_prompt(self, requests: int, depth: int) -> float:
        """How much less a round costs in a step with a prompt, which is bound by compute.

        There the weights are read anyway, and each verified token adds its own arithmetic.
        """
        row = self._table[DraftShape.chain(depth)]
        drafting = row[0][1] - self._table.get(NO_DRAFTS, row)[0][1]
        seconds = row[min(bisect_left(row, (requests, 0.0)), len(row) - 1)][1]
        return max(0.0, seconds - drafting - self._seconds_per_token * requests * (depth + 1))

    def observe(
        self, load: Load, shape: DraftShape, seconds: float, waited: float | None = None
    ) -> None:
        """Add a round in which every request was decoding with `shape`.

        The host spent `waited` of the `seconds` waiting for the device. If that is not known,
        the whole time counts as the device's.
        """
        cell = self._cells[load.cell]
        if (base := self._base(cell, load.requests, shape)) is None:
            return
        cell.host_seconds.append(0.0 if waited is None else seconds - waited)
        if cell.window is None or cell.window.shape != shape:
            cell.window = _Window(shape)
        window = cell.window
        window.remainders.append((seconds - base) / load.requests)
        if waited == 0:
            window.device_bound = False
        if len(window.remainders) < WINDOW:
            return

        # Where the host did not always wait, the rounds only show the most that the device took.
        remainder = median(window.remainders) if window.device_bound else max(window.remainders)
        cell.hides_host = waited is None and NO_TIME < base < SHORT_ROUND
        if cell.hides_host and remainder > (known := cell.remainders.get(shape, remainder)):
            remainder = known + SHORT_ROUND_RISE * (remainder - known)
        if base + remainder * load.requests < STALE_TABLE_RATIO * base and cell.uses_table:
            cell = self._cells[load.cell] = _Cell(uses_table=False, host_seconds=cell.host_seconds)
            cell.add(shape, remainder + base / load.requests)
        elif window.device_bound or remainder < cell.remainder(shape):
            cell.add(shape, remainder)
        cell.end_window(shape)
        for other in self._cells.values():
            other.estimates.clear()
        self.last_timed = shape

    def _base(self, cell: _Cell, requests: int, shape: DraftShape) -> float | None:
        row = self._table.get(shape, [])
        index = bisect_left(row, (requests, 0.0))
        if index == len(row):
            return None
        return row[index][1] if cell.uses_table else NO_TIME
