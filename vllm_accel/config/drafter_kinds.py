"""One record for each kind of drafter. To add a kind, add a record to `KINDS`.

`bench` reads this too, so it does not import vLLM.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig

_STOCK = "vllm.v1.worker.gpu.spec_decode"
_OURS = "vllm_accel.worker.v2.spec_decode"


class Checkpoint(NamedTuple):
    config: Mapping[str, Any]  # its config.json
    tensors: Collection[str]  # empty if the names cannot be read

    def declares(self, word: str) -> bool:
        keys = ("speculators_model_type", "architectures", "model_type")
        return any(word in str(self.config.get(key)).lower() for key in keys)

    def holds(self, *parts: str) -> bool:
        return any(part in name for name in self.tensors for part in parts)

    def setting(self, key: str, default: Any = None) -> Any:
        """Block drafters keep their settings at the top level or under `dflash_config`."""
        nested = self.config.get("dflash_config") or {}
        return nested.get(key, self.config.get(key, default))


@dataclass(frozen=True, kw_only=True)
class DrafterKind:
    name: str
    method: str  # vLLM's, which several kinds may share
    recognise: Callable[[Checkpoint], bool]
    # Import paths, since importing a speculator needs a worker. Ours takes the place of vLLM's.
    stock_speculator: str
    speculator: str | None = None
    # How many drafts it was trained to make in one pass, if it says. That is `auto`'s ceiling.
    trained_block: Callable[[Checkpoint], int | None] = lambda checkpoint: None
    # What can run with it. `auto` leaves the rest off, and asking for the rest is an error.
    lean_drafter: bool = True
    lookup: bool = True
    any_depth: bool = True  # the depth may change from step to step


def _dflash_block(checkpoint: Checkpoint, drafts_from_anchor: bool = False) -> int | None:
    size = checkpoint.setting("block_size")
    if not isinstance(size, int):
        return None
    # The anchor is the block's first token, which is the target's own.
    if checkpoint.setting("sample_from_anchor", drafts_from_anchor):
        return max(1, size)
    return max(1, size - 1)


def _dspark_block(checkpoint: Checkpoint) -> int | None:
    return _dflash_block(checkpoint, "speculators_model_type" not in checkpoint.config)


def _is_eagle(checkpoint: Checkpoint) -> bool:
    if checkpoint.declares("eagle") or {"fc.weight", "model.fc.weight"} & set(checkpoint.tensors):
        return True
    # The first EAGLE drafters are pickles, whose names cannot be read from the Hub.
    return not checkpoint.tensors and checkpoint.config.get("num_hidden_layers") == 1


# The first that recognises a checkpoint wins, so a kind stands before those that it extends.
KINDS = (
    DrafterKind(
        name="Gemma 4",
        method="mtp",
        recognise=lambda c: c.declares("gemma4") and c.declares("assistant"),
        stock_speculator=f"{_STOCK}.gemma4.speculator.Gemma4Speculator",
        lean_drafter=False,
        lookup=False,
        any_depth=False,
    ),
    DrafterKind(
        name="DSpark",
        method="dspark",
        recognise=lambda c: c.declares("dspark") or "markov_rank" in c.config,
        stock_speculator=f"{_STOCK}.dspark.speculator.DSparkSpeculator",
        speculator=f"{_OURS}.block.speculator.AccelDSparkSpeculator",
        trained_block=_dspark_block,
    ),
    DrafterKind(
        name="DFlash2",
        method="dflash",
        recognise=lambda c: c.declares("dflash2"),
        stock_speculator=f"{_STOCK}.dflash2.speculator.DFlash2Speculator",
        trained_block=_dflash_block,
        lean_drafter=False,
        lookup=False,
        any_depth=False,
    ),
    DrafterKind(
        name="DFlash",
        method="dflash",
        recognise=lambda c: (
            c.declares("dflash") or c.declares("dspine") or "dflash_config" in c.config
        ),
        stock_speculator=f"{_STOCK}.dflash.speculator.DFlashSpeculator",
        speculator=f"{_OURS}.block.speculator.AccelDFlashSpeculator",
        trained_block=_dflash_block,
    ),
    DrafterKind(
        name="EAGLE-3",
        method="eagle3",
        recognise=lambda c: (
            c.declares("eagle3") or "draft_vocab_size" in c.config or c.holds("hidden_norm.weight")
        ),
        stock_speculator=f"{_STOCK}.eagle.speculator.EagleSpeculator",
        speculator=f"{_OURS}.speculator.AccelEagleSpeculator",
    ),
    DrafterKind(
        name="MTP",
        method="mtp",
        recognise=lambda c: c.declares("mtp") or c.holds("mtp", "eh_proj"),
        stock_speculator=f"{_STOCK}.mtp.speculator.MTPSpeculator",
        speculator=f"{_OURS}.speculator.AccelMTPSpeculator",
    ),
    DrafterKind(
        name="EAGLE",
        method="eagle",
        recognise=_is_eagle,
        stock_speculator=f"{_STOCK}.eagle.speculator.EagleSpeculator",
        speculator=f"{_OURS}.speculator.AccelEagleSpeculator",
    ),
)


def recognise(checkpoint: Checkpoint, method: str | None = None) -> DrafterKind | None:
    """The checkpoint's kind. With a `method`, it is one of that method's kinds."""
    kinds = [kind for kind in KINDS if method in (None, kind.method)]
    plainest = kinds[-1] if method and kinds else None
    return next((kind for kind in kinds if kind.recognise(checkpoint)), plainest)


def drafter_method(config: Mapping[str, Any], tensors: Collection[str]) -> str | None:
    kind = recognise(Checkpoint(config, tensors))
    return kind.method if kind else None


def kind_of(speculation: "SpeculativeConfig") -> DrafterKind | None:
    """By the exact class that vLLM would build: a subclass is some model's own speculator."""
    built = (speculation.method, speculation.speculator_config.speculator_class)
    return next((kind for kind in KINDS if (kind.method, kind.stock_speculator) == built), None)


def kind_names(kinds: Collection[DrafterKind] = KINDS) -> str:
    *others, last = sorted(kind.name for kind in kinds)
    return f"{', '.join(others)} or {last}" if others else last
