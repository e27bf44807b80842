"""One record for each kind of drafter. To add a kind, add a record to `KINDS`.

`bench` reads this too, so it does not import vLLM.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from vllm_accel.config import drafter_dialects as dialects
from vllm_accel.config import drafter_tensors as tensors
from vllm_accel.config.drafter_dialects import Changes, Checkpoint
from vllm_accel.config.drafter_tensors import Build, Layout

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig

_STOCK = "vllm.v1.worker.gpu.spec_decode"
_OURS = "vllm_accel.worker.v2.spec_decode"


@dataclass(frozen=True, kw_only=True)
class DrafterKind:
    name: str
    method: str  # vLLM's, which several kinds may share
    recognise: Callable[[Checkpoint], bool]
    # Import paths, since importing a speculator needs a worker. Ours takes the place of vLLM's.
    stock_speculator: str
    speculator: str
    translate: Callable[[Checkpoint], Changes] = lambda checkpoint: {}
    # Its tensors, by the module of the class that vLLM builds. Other classes' go unchecked.
    layouts: Mapping[str, Callable[[Build], Layout]] = field(default_factory=dict)
    taps_layers: bool = False  # it reads hidden states from within the target
    caveat: str | None = None  # for a warning
    # How many drafts it was trained to make in one pass, if it says. That is `auto`'s ceiling.
    trained_block: Callable[[Checkpoint], int | None] = lambda checkpoint: None
    # What can run with it. `auto` leaves the rest off, and asking for the rest is an error.
    lean_drafter: bool = True
    lookup: bool = True


def _is_eagle(checkpoint: Checkpoint) -> bool:
    if checkpoint.declares("eagle") or {"fc.weight", "model.fc.weight"} & set(checkpoint.tensors):
        return True
    # The first EAGLE drafters are pickles, whose names cannot be read from the Hub.
    return not checkpoint.tensors and checkpoint.config.get("num_hidden_layers") == 1


_EAGLE3 = DrafterKind(
    name="EAGLE-3",
    method="eagle3",
    recognise=lambda c: (
        c.declares("eagle3") or "draft_vocab_size" in c.config or c.holds("hidden_norm.weight")
    ),
    stock_speculator=f"{_STOCK}.eagle.speculator.EagleSpeculator",
    speculator=f"{_OURS}.speculator.AccelEagleSpeculator",
    translate=dialects.eagle3,
    layouts={"llama_eagle3": tensors.eagle3, "qwen3_eagle3": tensors.eagle3},
    taps_layers=True,
)
# The first that recognises a checkpoint wins, so a kind stands before those that it extends.
KINDS = (
    DrafterKind(
        name="Gemma 4",
        method="mtp",
        recognise=lambda c: c.declares("gemma4") and c.declares("assistant"),
        stock_speculator=f"{_STOCK}.gemma4.speculator.Gemma4Speculator",
        speculator=f"{_OURS}.gemma4.AccelGemma4Speculator",
        lean_drafter=False,
        lookup=False,
    ),
    DrafterKind(
        name="DSpark",
        method="dspark",
        recognise=lambda c: (
            (c.declares("dspark") or "markov_rank" in c.config)
            and not dialects.is_headless_dspark(c)
        ),
        stock_speculator=f"{_STOCK}.dspark.speculator.DSparkSpeculator",
        speculator=f"{_OURS}.block.speculator.AccelDSparkSpeculator",
        translate=dialects.dspark,
        layouts={"qwen3_dspark": tensors.dspark},
        taps_layers=True,
        trained_block=dialects.trained_block,
    ),
    DrafterKind(
        name="DFlash2",
        method="dflash",
        recognise=lambda c: c.declares("dflash2"),
        stock_speculator=f"{_STOCK}.dflash2.speculator.DFlash2Speculator",
        speculator=f"{_OURS}.block.speculator.AccelDFlash2Speculator",
        translate=dialects.dflash,
        layouts={"qwen3_dflash2": tensors.dflash2},
        taps_layers=True,
        trained_block=dialects.trained_block,
        lean_drafter=False,
        lookup=False,  # Sampled drafts reset only their own candidates in the cache of logits.
    ),
    DrafterKind(
        name="DFlash",
        method="dflash",
        recognise=lambda c: (
            c.declares("dflash")
            or c.declares("dspine")
            or "dflash_config" in c.config
            or dialects.is_headless_dspark(c)
        ),
        stock_speculator=f"{_STOCK}.dflash.speculator.DFlashSpeculator",
        speculator=f"{_OURS}.block.speculator.AccelDFlashSpeculator",
        translate=dialects.dflash,
        layouts={"qwen3_dflash": tensors.dflash},
        taps_layers=True,
        trained_block=dialects.trained_block,
    ),
    # Its first draft is an EAGLE-3 step, which is all that vLLM runs of it.
    replace(
        _EAGLE3,
        name="P-EAGLE",
        recognise=lambda c: c.declares("peagle") or c.holds("mask_hidden"),
        trained_block=lambda checkpoint: 1,
        caveat="vLLM cannot run its parallel drafts, so only the first is as it was trained",
    ),
    _EAGLE3,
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
        translate=dialects.eagle,
        layouts={"llama_eagle": tensors.eagle},
    ),
)


def recognise(checkpoint: Checkpoint, method: str | None = None) -> DrafterKind | None:
    """The checkpoint's kind. With a `method`, it is one of that method's kinds."""
    kinds = [kind for kind in KINDS if method in (None, kind.method)]
    plainest = kinds[-1] if method and kinds else None
    return next((kind for kind in kinds if kind.recognise(checkpoint)), plainest)


def drafter_method(config: Mapping[str, Any], names: Collection[str]) -> str | None:
    kind = recognise(Checkpoint(config, names))
    return kind.method if kind else None


def kind_of(speculation: "SpeculativeConfig") -> DrafterKind | None:
    """By the exact class that vLLM would build: a subclass is some model's own speculator."""
    built = (speculation.method, speculation.speculator_config.speculator_class)
    plainest_first = (kind for kind in KINDS[::-1] if (kind.method, kind.stock_speculator) == built)
    return next(plainest_first, None)


def kind_names(kinds: Collection[DrafterKind] = KINDS) -> str:
    *others, last = sorted(kind.name for kind in kinds)
    return f"{', '.join(others)} or {last}" if others else last
