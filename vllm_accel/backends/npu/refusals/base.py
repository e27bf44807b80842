"""A refusal, and ways to say in the user's terms what asked for it."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

SPECULATIVE_METHODS = ("eagle", "eagle3", "mtp", "dflash", "dspark", "draft_model")
DROP = "Leave it out."


class Refusal(NamedTuple):
    name: str
    # What in the configuration asks for it, in the user's terms. Empty if nothing does.
    find: Callable[["VllmConfig"], str]
    hint: str

    def message(self, found: str) -> str:
        return f"The NPU does not support {self.name} ({found}). {self.hint}"


def models_of(config: "VllmConfig") -> list["ModelConfig"]:
    spec = config.speculative_config
    drafts = [spec.draft_model_config] if spec and spec.method in SPECULATIVE_METHODS else []
    return [config.model_config, *drafts]


def in_models(find: Callable[["ModelConfig"], object]) -> Callable[["VllmConfig"], str]:
    return lambda config: join(find(model) for model in models_of(config))


def join(findings: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(str(found) for found in findings if found))


def flags(**is_set: object) -> str:
    return join(value and f"--{name.replace('_', '-')}" for name, value in is_set.items())


def unless(allowed: bool, found: object) -> str:
    return "" if allowed else str(found)


def speculative_keys(*names: str) -> Callable[["VllmConfig"], str]:
    return lambda c: join(
        c.speculative_config and getattr(c.speculative_config, name) and name for name in names
    )
