"""Our own speculation settings, which travel to every process in `additional_config`."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import VllmConfig

CONFIG_KEY = "vllm_accel"
# Our own keys in --speculative-config. They are on under `auto`, and off otherwise.
SWITCHES = ("lean_drafter", "lookup")
# The deepest that `auto` drafts, unless told otherwise.
CEILING = 7
# A recurrent layer keeps one state for each draft, so depth costs cache capacity.
HYBRID_CEILING = 5
# Each depth costs a set of graphs, and past 3 neighbours differ by a percent or two.
_DEPTHS = (0, 1, 2, 3, 5, 7, 11)
# Past about this many tokens a pass is bound by compute, and verifying more cannot pay.
MAX_VERIFIED_TOKENS = 1024


@dataclass(frozen=True)
class SpeculationOptions:
    auto_depth: bool = False
    lean_drafter: bool = False
    lookup: bool = False

    @classmethod
    def of(cls, config: "VllmConfig") -> "SpeculationOptions":
        extra = config.additional_config
        return cls(**extra.get(CONFIG_KEY, {})) if isinstance(extra, dict) else cls()

    def added_to(self, additional_config: dict[str, Any]) -> dict[str, Any]:
        if self == SpeculationOptions():
            return additional_config
        return {**additional_config, CONFIG_KEY: asdict(self)}


def draft_depths(config: "VllmConfig") -> list[int]:
    """The depths that this engine's steps may have, rising."""
    ceiling: int = config.num_speculative_tokens
    if not SpeculationOptions.of(config).auto_depth:
        return [ceiling]
    return [*(depth for depth in _DEPTHS if depth < ceiling), ceiling]
