"""The engines that a suite compares, with their vLLM arguments."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import ceil, sqrt
from typing import Any, Literal

from vllm_accel.bench.suites import BLOCK_METHODS, NO_DRAFTER, Suite
from vllm_accel.bench.workloads import HISTORY, Case
from vllm_accel.compilation.plan import LONG_PROMPT_TOKENS, long_prompt_grid
from vllm_accel.config.options import CEILING, HYBRID_CEILING

_PREFILL_SIZES = "prefill_cudagraph_capture_token_sizes"
# `default` is stock with nothing but a drafter and k. `tuned` has every flag that helps it.
Role = Literal["default", "tuned", "ours"]
# Ours with the lean drafter, with lookup, with both or with neither; `low` is both at a poor
# acceptance. The rest are stock's.
Variant = Literal[
    "", "lean", "lookup", "all", "bare", "low", "suffix", "ngram", "adaptive", "replayssm"
]

_DEFAULT_DEPTH = 3
# vLLM's own default for `suffix`.
_SUFFIX_DEPTH = 8
_NGRAM = {"num_speculative_tokens": 5, "prompt_lookup_min": 2, "prompt_lookup_max": 4}
_LOW_RATE = 0.05
_STEP_TOKENS = 4096
# Room for a chat template, or for the rounds that an engine runs ahead of its client.
_SLACK_TOKENS = 128


@dataclass(frozen=True)
class Side:
    suite: Suite
    role: Role
    # 0 means no speculation. Under `auto` it is the ceiling.
    depth: int
    auto: bool = False
    variant: Variant = ""
    # It drafts from the text alone, without the suite's drafter.
    from_text: bool = False
    # It runs without being named.
    usual: bool = True
    # A side from --new-side has its own name, and that of the side that it was made from.
    own_name: str | None = None
    base: str | None = None
    # vLLM's flags, without their dashes.
    options: Mapping[str, Any] = field(default_factory=dict)
    memory_bytes: int = 0
    # Measure it under the first workload only.
    brief: bool = False

    @property
    def cases(self) -> list[Case]:
        cases = self.suite.traffic.cases
        return [case for case in cases if not self.brief or case.workload == cases[0].workload]

    @property
    def name(self) -> str:
        owner = "ours" if self.role == "ours" else "stock"
        if self.own_name:
            return self.own_name
        if self.role == "default":
            return "stock-default"
        if self.from_text or self.variant == "adaptive":
            return f"{owner}-{self.variant}"
        drafts = "auto" if self.auto else f"k{self.depth}" if self.depth else "plain"
        return "-".join(filter(None, (owner, drafts, self.variant)))

    @property
    def has_drafter(self) -> bool:
        return self.depth > 0 and not self.from_text

    @property
    def arguments(self) -> tuple[str, ...]:
        flags = []
        for name, value in self.options.items():
            if isinstance(value, bool):
                flags.append(f"--{name}" if value else f"--no-{name}")
            else:
                flags.append(f"--{name}={value if isinstance(value, str) else json.dumps(value)}")
        return (*flags, *self.suite.engine_arguments)

    @property
    def label(self) -> str:
        return f"{self.suite.name}/{self.name}"

    @property
    def acceptance(self) -> tuple[float, ...]:
        """The rates that are imposed on a shape."""
        if self.from_text:
            return ()
        if self.variant == "low":
            return tuple(_LOW_RATE ** (position + 1) for position in range(self.depth))
        return self.suite.acceptance[: self.depth]


def sides_of(suite: Suite, device: str, draft_options: Mapping[str, Any]) -> Iterator[Side]:
    """Every side of a suite, variants included. Stock vLLM runs on CUDA only."""
    has_stock = device == "cuda"
    alone, real = suite.method == NO_DRAFTER, not suite.synthetic
    ceiling = HYBRID_CEILING if suite.shape.recurrent_layers else CEILING
    ngram_depth = _NGRAM["num_speculative_tokens"]
    sides = [
        Side(suite, "tuned", 0),
        Side(suite, "ours", 0, usual=not has_stock),
        Side(suite, "tuned", _SUFFIX_DEPTH, variant="suffix", from_text=True, usual=real),
        Side(suite, "tuned", ngram_depth, variant="ngram", from_text=True, usual=real and alone),
    ]
    # With an MTP model, `auto` would take its drafter.
    if suite.method != "mtp":
        sides.append(
            Side(suite, "ours", ceiling, auto=True, variant="lookup", from_text=True, usual=alone)
        )
    if not alone:
        sides += _drafter_sides(suite, ceiling)
    for side in sides:
        if has_stock or side.role == "ours":
            yield _configure(side, _speculation(side, device, draft_options))


def derive(base: Side, name: str, options: Mapping[str, Any]) -> Side:
    """`base` with other flags. Objects are merged into its own, and null removes a key."""

    def merged(old: Any, new: Any) -> Any:
        if not isinstance(new, dict):
            return new
        old = old if isinstance(old, dict) else {}
        both = old | {key: merged(old.get(key), value) for key, value in new.items()}
        return {key: value for key, value in both.items() if value is not None}

    flags = {flag.lstrip("-").replace("_", "-"): value for flag, value in options.items()}
    flags = merged(dict(base.options), flags)
    depth = flags.get("speculative-config", {}).get("num_speculative_tokens", base.depth)
    return replace(base, own_name=name, base=base.name, options=flags, depth=depth)


def _drafter_sides(suite: Suite, ceiling: int) -> Iterator[Side]:
    # Imposed acceptance leaves lookup only its cost, which `all` shows.
    variants: list[Variant] = ["lean", "all"] if suite.synthetic else ["lean", "lookup", "all"]
    deepest = len(suite.acceptance) if suite.synthetic else CEILING
    if deepest >= _DEFAULT_DEPTH:
        yield Side(suite, "default", _DEFAULT_DEPTH, usual=False)
    for depth in suite.depths:
        yield Side(suite, "tuned", depth)
        if suite.shape.recurrent_layers:
            yield Side(suite, "tuned", depth, variant="replayssm", usual=depth == suite.depths[0])
        yield Side(suite, "ours", depth, usual=False)
        yield from (Side(suite, "ours", depth, variant=v, usual=False) for v in variants)
    # It trims drafts by the drafter's confidence, which random weights do not have.
    yield Side(suite, "tuned", max(suite.depths), variant="adaptive", usual=not suite.synthetic)
    variants += ["bare", "low"] if suite.synthetic else ["bare"]
    # Synthetic acceptance needs the ceiling spelt out.
    ceiling = min(ceiling, deepest)
    yield Side(suite, "ours", ceiling, auto=True)
    yield from (Side(suite, "ours", ceiling, auto=True, variant=v, usual=False) for v in variants)


def _lengths(suite: Suite) -> tuple[int, int]:
    """The tokens that the cache holds for each request, and the most that one request has."""
    traffic, limit = suite.traffic, suite.shape.max_positions
    if not suite.synthetic:
        # No tokenizer makes more tokens than there are bytes.
        longest = max(len(prompt.text.encode()) for prompt in traffic.prompts)
        tokens = min(max(longest + traffic.tokens + _SLACK_TOKENS, 1024), limit)
        return tokens, tokens
    longest = ceil(1.5 * traffic.prompt_tokens) + 3 * traffic.tokens + _SLACK_TOKENS
    # The mean request at its end, and three standard errors of a batch's mean prompt.
    usual = ceil(traffic.prompt_tokens * (1 + 0.87 / sqrt(max(traffic.loads)))) + 2 * traffic.tokens
    if any(case.workload == HISTORY for case in traffic.cases):
        # All requests share it, so the cache's room for one longest request holds it.
        longest += traffic.history_tokens
    return usual, min(longest, limit)


def _configure(side: Side, speculation: Mapping[str, Any]) -> Side:
    suite = side.suite
    shape, requests = suite.shape, max(suite.traffic.loads)
    tokens, max_model_len = _lengths(suite)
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
        options["speculative-config"] = speculation
    graphs = _graph_limits(side, requests * max_model_len) if side.role != "ours" else {}
    if graphs:
        options["compilation-config"] = graphs
    if suite.synthetic:
        options |= {"load-format": "dummy", "skip-tokenizer-init": True}
    if suite.shares_weights:
        options["worker-extension-cls"] = "vllm_accel.bench.worker.SharingExtension"
    elif shape.has_experts or (suite.synthetic and shape.is_fp8):
        options["worker-extension-cls"] = "vllm_accel.bench.worker.BenchExtension"
    if side.variant == "replayssm":
        options["use-replayssm"] = True
    memory = shape.engine_bytes(cache_bytes, requests, step_tokens, side.depth)
    memory += shape.attention_scratch_bytes(max(graphs.get(_PREFILL_SIZES, [0])))
    return replace(side, options=options, memory_bytes=memory)


def _speculation(side: Side, device: str, draft_options: Mapping[str, Any]) -> dict[str, Any]:
    suite = side.suite
    if not side.depth:
        # Left to itself, the plugin drafts with a checkpoint's own MTP drafter.
        return {"method": "none"} if side.role == "ours" and suite.method == "mtp" else {}
    if side.from_text:
        method = "auto" if side.auto else side.variant
        extra = _NGRAM if side.variant == "ngram" else {}
        return {"method": method, "num_speculative_tokens": side.depth, **extra}
    config: dict[str, Any] = {
        "method": "auto" if side.auto else suite.method,
        "num_speculative_tokens": side.depth,
        "model": suite.drafter,
    }
    if suite.synthetic:
        config["rejection_sample_method"] = "synthetic"
        config["synthetic_acceptance_rates"] = side.acceptance
        if suite.method == "eagle3":
            # A dummy drafter would borrow the target's LM head, which is far larger than its own.
            # The other kinds do so with real weights too.
            config["draft_load_config"] = {"load_format": "auto"}
    lean = side.variant in ("lean", "all", "low")
    if side.variant == "adaptive":
        config["enable_adaptive_verification"] = True
    elif side.variant and side.role == "ours":
        config |= {"lean_drafter": lean, "lookup": side.variant in ("lookup", "all", "low")}
    # `auto` gets no tuning, and the lean drafter brings its own. Adaptive verification needs the
    # drafter's logits, and vLLM refuses an fp8 LM head for block drafters.
    tunable = side.variant != "adaptive" and suite.method not in BLOCK_METHODS
    if side.role != "default" and not side.auto and not lean and tunable:
        config["use_local_argmax_reduction"] = True
        # An EAGLE-3 drafter has its own LM head. Ascend has no fp8.
        if suite.method != "eagle3" and device == "cuda":
            config["draft_lm_head_quantization"] = "fp8"
    if side.role != "default":
        config |= draft_options
    return {key: value for key, value in config.items() if value is not None}


def _graph_limits(side: Side, most_tokens: int) -> dict[str, Any]:
    loads = side.suite.traffic.loads
    limits: dict[str, Any] = {}
    if side.role == "tuned" and side.depth:
        # Stock's own grid, which it would cut off at 512 tokens, and no padding at any load.
        most = max(loads)
        grid = {1, 2, 4, *range(8, most, 8), *loads}
        limits["decode_cudagraph_capture_request_sizes"] = sorted(n for n in grid if n <= most)
    # Prefill is timed, so tuned stock gets the graphs for it that we have. And a small
    # max_num_seqs would cost untuned stock its usual ones.
    if side.role == "tuned":
        limits[_PREFILL_SIZES] = long_prompt_grid(min(LONG_PROMPT_TOKENS, most_tokens))
    else:
        limits["max_prefill_cudagraph_capture_tokens"] = 512
    return limits
