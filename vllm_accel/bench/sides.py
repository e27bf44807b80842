"""The engines that a suite compares, with their vLLM arguments."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from vllm_accel.bench.memory import GIB
from vllm_accel.bench.suites import PROMPT_TOKENS, Suite
from vllm_accel.config.options import CEILING, HYBRID_CEILING

# `default` is stock with nothing but a drafter and k. `tuned` has every flag that helps it.
Role = Literal["default", "tuned", "ours"]
# Ours with the lean drafter, with lookup or with both; `low` is both at a poor acceptance.
Variant = Literal["", "lean", "lookup", "all", "low"]

_DEFAULT_DEPTH = 3
_LOW_RATE = 0.05
_STEP_TOKENS = 4096
# Room for a chat template, or for the rounds that an engine runs ahead of its client.
_SLACK_TOKENS = 128
_SMALL_MODEL_BYTES = 4 * GIB


@dataclass(frozen=True)
class Side:
    suite: Suite
    role: Role
    # 0 means no drafter. Under `auto` it is the ceiling.
    depth: int
    auto: bool = False
    variant: Variant = ""
    arguments: tuple[str, ...] = ()
    memory_bytes: int = 0
    # Also measure it under a load that swings.
    swings: bool = False

    @property
    def name(self) -> str:
        if self.role == "default":
            return "stock-default"
        owner = "ours" if self.role == "ours" else "stock"
        drafts = "auto" if self.auto else f"k{self.depth}" if self.depth else "plain"
        return "-".join(filter(None, (owner, drafts, self.variant)))

    @property
    def label(self) -> str:
        return f"{self.suite.name}/{self.name}"

    @property
    def acceptance(self) -> tuple[float, ...]:
        """The rates that are imposed on a shape."""
        if self.variant == "low":
            return tuple(_LOW_RATE ** (position + 1) for position in range(self.depth))
        return self.suite.acceptance[: self.depth]


def sides_of(suite: Suite, device: str, draft_options: Mapping[str, Any]) -> Iterator[Side]:
    """Every side of a suite, variants included. Stock vLLM runs on CUDA only."""
    has_stock = device == "cuda"
    deepest = len(suite.acceptance) if suite.synthetic else CEILING
    # Synthetic acceptance needs the ceiling spelt out.
    ceiling = min(deepest, HYBRID_CEILING if suite.shape.recurrent_layers else CEILING)
    # Imposed acceptance leaves lookup only its cost, which `all` shows.
    variants: list[Variant] = (
        ["", "lean", "all"] if suite.synthetic else ["", "lean", "lookup", "all"]
    )

    sides = [Side(suite, "tuned", 0)]
    # With no drafter, the plugin can only save host time, which large models hide.
    if suite.shape.weight_bytes < _SMALL_MODEL_BYTES or not has_stock:
        sides.append(Side(suite, "ours", 0))
    if deepest >= _DEFAULT_DEPTH:
        sides.append(Side(suite, "default", _DEFAULT_DEPTH))
    for depth in suite.depths:
        sides.append(Side(suite, "tuned", depth))
        sides += [Side(suite, "ours", depth, variant=variant) for variant in variants]
    if suite.synthetic:
        variants.append("low")
    sides += [Side(suite, "ours", ceiling, auto=True, variant=variant) for variant in variants]
    for side in sides:
        if has_stock or side.role == "ours":
            yield _configure(side, _speculation(side, device, draft_options))


def _configure(side: Side, speculation: Mapping[str, Any]) -> Side:
    suite = side.suite
    shape, requests = suite.shape, max(suite.loads)
    if suite.synthetic:
        tokens = PROMPT_TOKENS + suite.tokens + _SLACK_TOKENS
        # The luckiest request runs far ahead of the batch's mean, which ends a pass.
        max_model_len = min(tokens + suite.tokens, shape.max_positions)
    else:
        # No tokenizer makes more tokens than there are bytes.
        longest = max(len(prompt.text.encode()) for prompt in suite.prompts)
        tokens = max(longest + suite.tokens + _SLACK_TOKENS, 1024)
        tokens = max_model_len = min(tokens, shape.max_positions)
    step_tokens = max(_STEP_TOKENS, requests * (max(CEILING, *suite.depths) + 1))
    cache_bytes = shape.cache_bytes(requests, tokens, max_model_len, side.depth)

    options: dict[str, Any] = {
        "max-num-seqs": requests,
        "max-model-len": max_model_len,
        "max-num-batched-tokens": step_tokens,
        "kv-cache-memory-bytes": cache_bytes,
        # With the cache's size given, this is only what must be free when the engine starts.
        "gpu-memory-utilization": 0.01,
    }
    if speculation:
        options["speculative-config"] = json.dumps(speculation)
    if side.role != "ours" and (graphs := _graph_limits(side)):
        options["compilation-config"] = json.dumps(graphs)
    arguments = [f"--{name}={value}" for name, value in options.items()]
    if suite.synthetic:
        arguments += ["--load-format=dummy", "--skip-tokenizer-init"]
    memory = shape.engine_bytes(cache_bytes, requests, step_tokens, side.depth)
    return replace(side, arguments=(*arguments, *suite.engine_arguments), memory_bytes=memory)


def _speculation(side: Side, device: str, draft_options: Mapping[str, Any]) -> dict[str, Any]:
    suite = side.suite
    if not side.depth:
        # Left to itself, the plugin drafts with a checkpoint's own MTP head.
        return {"method": "none"} if side.role == "ours" and suite.method == "mtp" else {}
    config: dict[str, Any] = {
        "method": "auto" if side.auto else suite.method,
        "num_speculative_tokens": side.depth,
        "model": suite.drafter,
    }
    if suite.synthetic:
        config["rejection_sample_method"] = "synthetic"
        config["synthetic_acceptance_rates"] = side.acceptance
        if suite.drafter is not None:
            # A dummy drafter would borrow the target's head, which is far larger than its own.
            # An MTP head does so with real weights too.
            config["draft_load_config"] = {"load_format": "auto"}
    lean = side.variant in ("lean", "all", "low")
    if side.auto or side.variant:
        config |= {"lean_drafter": lean, "lookup": side.variant in ("lookup", "all", "low")}
    # `auto` gets no tuning, and the lean drafter brings its own.
    if side.role != "default" and not side.auto and not lean:
        config["use_local_argmax_reduction"] = True
        # An EAGLE-3 drafter has its own head. Ascend has no fp8.
        if suite.method != "eagle3" and device == "cuda":
            config["draft_lm_head_quantization"] = "fp8"
    if side.role != "default":
        config |= draft_options
    return {key: value for key, value in config.items() if value is not None}


def _graph_limits(side: Side) -> dict[str, Any]:
    suite = side.suite
    limits: dict[str, Any] = {}
    if side.role == "tuned" and side.depth:
        # Stock's own grid, which it would cut off at 512 tokens, and no padding at any load.
        most = max(suite.loads)
        grid = (1, 2, 4, *range(8, most, 8), *suite.loads)
        limits["decode_cudagraph_capture_request_sizes"] = sorted({n for n in grid if n <= most})
    if not suite.synthetic:
        # Prefill is timed here. A small max_num_seqs would cost stock its usual graphs for it.
        limits["max_prefill_cudagraph_capture_tokens"] = 512
    return limits
