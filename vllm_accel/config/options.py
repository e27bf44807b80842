"""Our options: one validated model, which travels to every process in `additional_config`.

To add an option, add a field to `SpeculationOptions`, and list it in docs/public-surface.md.
"""

from collections.abc import Collection, Mapping
from dataclasses import asdict, field, fields
from difflib import get_close_matches
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationError
from pydantic.dataclasses import dataclass

from vllm_accel.errors import AccelError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# In `additional_config`: what the user wrote, and what we made of all the flags. They are kept
# apart because the same arguments may be turned into a configuration again.
CONFIG_KEY, RESOLVED_KEY = "vllm_accel", "vllm_accel_resolved"
SPECULATION, ADDITIONAL = "--speculative-config", f'"{CONFIG_KEY}" in --additional-config'
# The deepest that `auto` drafts, unless told otherwise.
CEILING = 7
# Each draft adds to a recurrent layer's state, so depth costs cache capacity.
HYBRID_CEILING = 5
# Each depth costs a set of graphs, and past 3 neighbours differ by a percent or two.
_DEPTHS = (0, 1, 2, 3, 5, 7, 11)
# Past about this many tokens a pass is bound by compute, and verifying more cannot pay.
MAX_VERIFIED_TOKENS = 1024
# With its root, a tree fills the 64 bits of an ancestor mask.
MAX_TREE_NODES = 63


def _option(flag: str, default: Any, *, under_auto: Any = None) -> Any:
    """A key that users write under `flag`. `under_auto` is its default with `"method": "auto"`."""
    return field(default=default, metadata={"flag": flag, "under_auto": under_auto})


@dataclass(frozen=True, config=ConfigDict(extra="forbid"))
class SpeculationOptions:
    """A field's type validates it: use `Literal` for choices and `Annotated` for a range."""

    # Whether the method is `auto`, and whether its depth can change from step to step.
    auto_method: bool = False
    auto_depth: bool = False
    # ReplaySSM's, or 0 if the engine speculates without it, or not at all.
    replayssm_buffer_len: int = 0
    # None leaves it to `config.lean`, which needs the whole configuration.
    lean_drafter: bool | None = _option(SPECULATION, None, under_auto=True)
    lookup: bool = _option(SPECULATION, False, under_auto=True)
    lookup_scope: Literal["request", "server"] = _option(SPECULATION, "request")
    successors: bool = _option(SPECULATION, False, under_auto=True)
    fused_target: bool = _option(ADDITIONAL, True)
    replayssm: bool = _option(ADDITIONAL, True)  # whether it may be on by default
    # The most draft nodes for a request. None leaves it to the method and the device.
    tree_nodes: Annotated[int, Field(ge=0, le=MAX_TREE_NODES, strict=True)] | None = _option(
        SPECULATION, None
    )

    @classmethod
    def of(cls, config: "VllmConfig") -> "SpeculationOptions":
        extra = config.additional_config if isinstance(config.additional_config, dict) else {}
        return cls(**extra.get(RESOLVED_KEY, extra.get(CONFIG_KEY) or {}))

    @classmethod
    def parse(
        cls, speculative: Mapping[str, Any], additional_config: object, *, auto: bool = False
    ) -> "SpeculationOptions":
        """Read our keys of both flags. `speculative` may hold vLLM's keys too."""
        given = {key: value for key, value in speculative.items() if key in keys_of(SPECULATION)}
        given |= _additional_options(additional_config)
        defaults = {f.name: f.metadata.get("under_auto") for f in fields(cls)} if auto else {}
        try:
            return cls(**{k: v for k, v in (defaults | given).items() if v is not None})
        except ValidationError as error:
            first = error.errors()[0]
            key = str(first["loc"][0])
            flag = SPECULATION if key in keys_of(SPECULATION) else ADDITIONAL
            rule = first["msg"].replace("Input should", "must")
            if first["type"].startswith("bool"):
                rule = "must be true or false"
            raise AccelError(f"{key} in {flag} {rule}, not {given[key]!r}.") from None

    def added_to(self, additional_config: dict[str, Any]) -> dict[str, Any]:
        if self == SpeculationOptions() and not additional_config.keys() & OUR_KEYS:
            return additional_config
        return {**additional_config, RESOLVED_KEY: asdict(self)}


def keys_of(flag: str) -> tuple[str, ...]:
    return tuple(f.name for f in fields(SpeculationOptions) if f.metadata.get("flag") == flag)


OUR_KEYS = {CONFIG_KEY, RESOLVED_KEY}


def _additional_options(additional_config: object) -> dict[str, Any]:
    if not isinstance(additional_config, dict):
        raise AccelError(f"--additional-config takes a JSON object, not {additional_config!r}.")
    sections = with_underscores(additional_config)
    for key in sections:
        if key in keys_of(ADDITIONAL):
            raise AccelError(f'Put {key} in --additional-config under "{CONFIG_KEY}".')
        if key in keys_of(SPECULATION):
            raise AccelError(f"Move {key} from --additional-config to {SPECULATION}.")
    ours = sections.get(CONFIG_KEY)
    if not isinstance(ours, dict | None):
        raise AccelError(f"{ADDITIONAL} takes a JSON object, not {ours!r}.")
    given = with_underscores(ours or {})
    for key in given:
        if key in keys_of(SPECULATION):
            raise AccelError(f"{key} is not a key of {ADDITIONAL}. Move it to {SPECULATION}.")
        refuse_unknown(ADDITIONAL, "key", key, keys_of(ADDITIONAL))
    return given


def with_underscores(settings: Mapping[Any, Any]) -> dict[str, Any]:
    """vLLM takes `a-key` for `a_key`, and so do we."""
    return {str(key).replace("-", "_"): value for key, value in settings.items()}


def refuse_unknown(flag: str, kind: str, given: object, valid: Collection[str]) -> None:
    if given in list(valid):  # a list, because `given` may not be hashable
        return
    by_lower_case = {str(name).lower(): name for name in valid}
    nearest = get_close_matches(str(given).lower(), by_lower_case, n=1, cutoff=0)
    hint = f"The nearest valid one is {by_lower_case[nearest[0]]!r}." if nearest else "Remove it."
    raise AccelError(f"{flag} has no {kind} {given!r}. {hint}")


def draft_depths(config: "VllmConfig") -> list[int]:
    """The depths that this engine's steps may have, rising."""
    ceiling: int = config.num_speculative_tokens
    if not SpeculationOptions.of(config).auto_depth:
        return [ceiling]
    return [*(depth for depth in _DEPTHS if depth < ceiling), ceiling]
