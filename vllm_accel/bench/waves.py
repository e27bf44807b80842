"""Packs engines into waves. The engines of a wave are up at the same time."""

from collections.abc import Callable, Hashable, Sequence

from vllm_accel.bench.memory import GIB
from vllm_accel.bench.sides import Side
from vllm_accel.errors import AccelError

# Bin packing is hard, so give up on a number of waves after this many placements.
_SEARCH_STEPS = 20_000


def pack(sides: Sequence[Side], memory_bytes: int, max_engines: int) -> list[list[Side]]:
    """As few waves as can be found. Ours and tuned stock at one k share one wherever they fit."""

    def fits(group: Sequence[Side]) -> bool:
        # `auto` times its rounds as it starts, so two such sides would disturb each other. Under
        # serving traffic they must share a wave to take turns, and are launched apart instead.
        autos = [
            s.suite.name for s in group if s.auto and s.suite.synthetic and not s.suite.traffic
        ]
        alone = len(autos) == len(set(autos))
        return alone and len(group) <= max_engines and _bytes(group) <= memory_bytes

    def split(group: list[Side], keys: Sequence[Callable[[Side], Hashable]]) -> list[list[Side]]:
        """Split by the first key, and by the next wherever a part is still too large."""
        parts: dict[Hashable, list[Side]] = {}
        for side in group:
            parts.setdefault(keys[0](side), []).append(side)
        return [u for p in parts.values() for u in ([p] if fits(p) else split(p, keys[1:]))]

    for side in sides:
        if not fits([side]):
            raise AccelError(
                f"{side.label} needs about {side.memory_bytes / GIB:.1f} GiB, and "
                f"{memory_bytes / GIB:.1f} GiB can be used. Lower --loads or --depths, leave it "
                "out with --skip, or overrule the estimate with --memory."
            )
    deepest = {
        side.suite.name: side.depth for side in sides if side.role == "tuned" and not side.variant
    }

    def comparison(side: Side) -> Hashable:
        # Sides with one key are compared. The start-up of `auto` is compared with the deepest k's.
        depth = deepest.get(side.suite.name) if side.auto else side.depth
        return side.suite.name, depth, side.role == "default", side.variant

    keys: list[Callable[[Side], Hashable]] = [
        lambda side: side.suite.name,
        comparison,
        lambda side: side.auto,
        lambda side: side.label,
    ]
    number = 1
    # Only engines of one wave take turns, so keep suites whole where that costs no wave.
    while not (
        waves := _search(split(list(sides), keys), number, fits)
        or _search(split(list(sides), keys[1:]), number, fits)
    ):
        number += 1
    return [sorted(wave, key=sides.index) for wave in waves if wave]


def _search(
    units: list[list[Side]], number: int, fits: Callable[[Sequence[Side]], bool]
) -> list[list[Side]] | None:
    """First fit, largest first, with backtracking."""
    units = sorted(units, key=_bytes, reverse=True)
    waves: list[list[Side]] = [[] for _ in range(number)]
    steps = 0

    def place(index: int) -> bool:
        nonlocal steps
        if index == len(units):
            return True
        unit = units[index]
        for wave in waves:
            if steps < _SEARCH_STEPS and fits(wave + unit):
                steps += 1
                wave += unit
                if place(index + 1):
                    return True
                del wave[-len(unit) :]
            if not wave:  # The other empty waves would fare no better.
                break
        return False

    return waves if place(0) else None


def _bytes(sides: Sequence[Side]) -> int:
    return sum(side.memory_bytes for side in sides)
