"""The cards and chips that `doctor` can plan for on a machine that has none."""

from typing import NamedTuple

from vllm_accel.errors import AccelError


class Card(NamedTuple):
    name: str
    device: str
    memory_gib: int  # as its driver reports it, rounded down
    capability: tuple[int, int] = (0, 0)  # of a GPU


CARDS = (
    Card("A10", "cuda", 22, (8, 6)),
    Card("A100-40GB", "cuda", 39, (8, 0)),
    Card("A100", "cuda", 79, (8, 0)),
    Card("L4", "cuda", 22, (8, 9)),
    Card("L40S", "cuda", 44, (8, 9)),
    Card("RTX4090", "cuda", 23, (8, 9)),
    Card("RTX5090", "cuda", 31, (12, 0)),
    Card("H20", "cuda", 95, (9, 0)),
    Card("H100", "cuda", 79, (9, 0)),
    Card("H200", "cuda", 139, (9, 0)),
    Card("B200", "cuda", 178, (10, 0)),
    Card("A2-32GB", "npu", 29),
    Card("A2", "npu", 60),
    Card("A3", "npu", 61),
)
_CHIPS = {"910b4": "A2-32GB", "910b": "A2", "910b2": "A2", "910b3": "A2", "910c": "A3"}
MAX_DEVICES = {"cuda": 8, "npu": 16}


def card_named(text: str) -> Card:
    def plain(name: str) -> str:
        return name.lower().replace(" ", "").replace("-", "")

    name = plain(text)
    for maker in ("nvidia", "ascend", "atlas"):
        name = name.removeprefix(maker)
    name = plain(_CHIPS.get(name, name))
    if card := next((card for card in CARDS if plain(card.name) == name), None):
        return card
    names = ", ".join(card.name for card in CARDS)
    raise AccelError(f"--plan-for {text}: no such card or chip. Choose the nearest of {names}.")
