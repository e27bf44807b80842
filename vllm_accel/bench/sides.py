"""The engines that a suite compares, with their vLLM arguments."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from vllm_accel.bench.memory import GIB
from vllm_accel.bench.suites import PROMPT_TOKENS, Suite

# `default` is stock with nothing but a drafter and k. `tuned` has every flag that helps it.
Role = Literal["default", "tuned", "ours"]

_DEFAULT_DEPTH = 3
_STEP_TOKENS = 4096
# Room for a chat template, or for the rounds that an engine runs ahead of its client.
_SLACK_TOKENS = 128
_SMALL_MODEL_BYTES = 4 * GIB


@dataclass(frozen=True)
class Side:
    suite: Suite
    role: Role
    # 0 means no drafter.
    depth: int
    arguments: tuple[str, ...]
    memory_bytes: int

    @property
    def name(self) -> str:
        if self.role == "default":
            return "stock-default"
        owner = "ours" if self.role == "ours" else "stock"
        return f"{owner}-k{self.depth}" if self.depth else f"{owner}-plain"

    @property
    def label(self) -> str:
        return f"{self.suite.name}/{self.name}"


def sides_of(suite: Suite, device: str, draft_options: Mapping[str, Any]) -> Iterator[Side]:
    """Every side of a suite. Stock vLLM runs on CUDA only."""
    has_stock = device == "cuda"
    roles: list[tuple[Role, int]] = [("tuned", 0)]
    # With no drafter, the plugin can only save host time, which large models hide.
    if suite.shape.weight_bytes < _SMALL_MODEL_BYTES or not has_stock:
        roles.append(("ours", 0))
    if suite.acceptance[_DEFAULT_DEPTH - 1 :] or not suite.synthetic:
        roles.append(("default", _DEFAULT_DEPTH))
    for depth in suite.depths:
        roles += [("tuned", depth), ("ours", depth)]

    tuning: dict[str, Any] = {"use_local_argmax_reduction": True}
    # An EAGLE-3 drafter has its own head. Ascend has no fp8.
    if suite.method != "eagle3" and device == "cuda":
        tuning["draft_lm_head_quantization"] = "fp8"
    tuning = {key: value for key, value in {**tuning, **draft_options}.items() if value is not None}
    for role, depth in roles:
        if has_stock or role == "ours":
            yield _side(suite, role, depth, {} if role == "default" else tuning)


def _side(suite: Suite, role: Role, depth: int, tuning: Mapping[str, Any]) -> Side:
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
    step_tokens = max(_STEP_TOKENS, requests * (max(suite.depths) + 1))
    cache_bytes = shape.cache_bytes(requests, tokens, max_model_len, depth)

    options: dict[str, Any] = {
        "max-num-seqs": requests,
        "max-model-len": max_model_len,
        "max-num-batched-tokens": step_tokens,
        "kv-cache-memory-bytes": cache_bytes,
        # With the cache's size given, this is only what must be free when the engine starts.
        "gpu-memory-utilization": 0.01,
    }
    if depth:
        options["speculative-config"] = json.dumps({**_drafter(suite, depth), **tuning})
    if role == "tuned" and (graphs := _graph_limits(suite, depth)):
        options["compilation-config"] = json.dumps(graphs)
    arguments = [f"--{name}={value}" for name, value in options.items()]
    if suite.synthetic:
        arguments += ["--load-format=dummy", "--skip-tokenizer-init"]
    memory = shape.engine_bytes(cache_bytes, requests, step_tokens, depth)
    return Side(suite, role, depth, (*arguments, *suite.engine_arguments), memory)


def _drafter(suite: Suite, depth: int) -> dict[str, Any]:
    config: dict[str, Any] = {"method": suite.method, "num_speculative_tokens": depth}
    if suite.drafter is not None:
        config["model"] = suite.drafter
    if suite.synthetic:
        config["rejection_sample_method"] = "synthetic"
        config["synthetic_acceptance_rates"] = suite.acceptance[:depth]
        if suite.drafter is not None:
            # A dummy drafter would borrow the target's head, which is far larger than its own.
            # An MTP head does so with real weights too.
            config["draft_load_config"] = {"load_format": "auto"}
    return config


def _graph_limits(suite: Suite, depth: int) -> dict[str, Any]:
    limits: dict[str, Any] = {}
    if depth:
        # Stock's own grid, which it would cut off at 512 tokens, and no padding at any load.
        most = max(suite.loads)
        grid = (1, 2, 4, *range(8, most, 8), *suite.loads)
        limits["decode_cudagraph_capture_request_sizes"] = sorted({n for n in grid if n <= most})
    if not suite.synthetic:
        # Prefill is timed here. A small max_num_seqs would cost stock its usual graphs for it.
        limits["max_prefill_cudagraph_capture_tokens"] = 512
    return limits
