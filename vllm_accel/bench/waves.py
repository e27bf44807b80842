"""Packs engines into waves. The engines of a wave start side by side, and then take turns."""

from collections.abc import Callable, Hashable, Sequence

from vllm_accel.bench.memory import GIB
from vllm_accel.bench.sides import Side
from vllm_accel.errors import AccelError


def pack(sides: Sequence[Side], memory_bytes: int, max_engines: int) -> list[list[Side]]:
    """A suite stays whole where it fits. Otherwise ours and tuned stock at one k stay together."""

    def fits(group: Sequence[Side]) -> bool:
        return len(group) <= max_engines and _bytes(group) <= memory_bytes

    def split(group: Sequence[Side], keys: list[Callable[[Side], Hashable]]) -> list[list[Side]]:
        """Split by the first key, and by the next wherever a part is still too large."""
        parts: dict[Hashable, list[Side]] = {}
        for side in group:
            parts.setdefault(keys[0](side), []).append(side)
        units = []
        for part in parts.values():
            units += [part] if fits(part) else split(part, keys[1:])
        return units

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
        # Sides with one key are compared. `auto` is compared with the deepest k.
        depth = deepest.get(side.suite.name) if side.auto else side.depth
        return depth, side.role == "default", side.variant

    units = split(sides, [lambda s: s.suite.name, comparison, lambda s: s.auto, lambda s: s.label])
    waves: list[list[Side]] = []
    for unit in sorted(units, key=_bytes, reverse=True):
        if wave := next((wave for wave in waves if fits(wave + unit)), None):
            wave += unit
        else:
            waves.append(unit)
    return [sorted(wave, key=sides.index) for wave in waves]


def _bytes(sides: Sequence[Side]) -> int:
    return sum(side.memory_bytes for side in sides)
