"""Turns the command's options into engines and waves."""

import argparse
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from vllm_accel.bench import suites
from vllm_accel.bench.memory import GIB, Config, Shape
from vllm_accel.bench.prompts import Prompt, interleave, read_prompts, spread
from vllm_accel.bench.server_engine import server_command
from vllm_accel.bench.sides import Side, derive, sides_of
from vllm_accel.bench.suites import (
    BLOCK_METHODS,
    DATA,
    DEFAULT_LOADS,
    FP8_FROM,
    NO_DRAFTER,
    PAIR,
    WIDENED,
    Suite,
)
from vllm_accel.bench.traffic import Traffic
from vllm_accel.bench.workloads import HISTORY, Case, Mix
from vllm_accel.errors import AccelError

_DEPTHS = (3, 5, 7)
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DRAFTER = "examples/smollm2-eagle"
_TO_FP8 = "--quantization=fp8_per_tensor"
_HOST_BYTES_AN_ENGINE = 6 * GIB


class Checkpoint(NamedTuple):
    """One that the run must write first: `source` widened, or else random in its shape."""

    source: str
    widened: Config | None = None


def plan_sides(
    args: argparse.Namespace, device: str, scratch: Path
) -> tuple[list[Side], dict[Path, Checkpoint]]:
    """The chosen sides, and the folders in `scratch` that they load."""
    names = list(dict.fromkeys(args.suites or [PAIR]))
    if not {PAIR, WIDENED} & set(names) and any(
        (args.model, args.drafter, args.method, args.prompts)
    ):
        raise AccelError(
            "--model, --drafter, --method and --prompts need the suite `pair` or `widened`."
        )
    chosen = [_pair(args, n) if n in (PAIR, WIDENED) else _shape(args, n) for n in names]
    labels = [suite.name for suite in chosen]
    if len(set(labels)) < len(labels):
        raise AccelError(f"Two suites share a name: {', '.join(labels)}. Rename a folder.")
    for scope, _ in (*args.depths, *args.loads, *args.engine_args, *args.workloads):
        if scope is not None and scope not in labels:
            raise AccelError(f"{scope}= names no suite of this run. Choose {', '.join(labels)}.")

    sides: list[Side] = []
    checkpoints: dict[Path, Checkpoint] = {}
    for suite in chosen:
        if suite.widened_from:
            suite, widened = _widen(suite, scratch)
            checkpoints |= widened
        elif suite.synthetic and suite.drafter and suite.method == "eagle3":
            folder = scratch / Path(suite.drafter).name
            checkpoints[folder] = Checkpoint(suite.drafter)
            suite = replace(suite, drafter=str(folder))
        sides += sides_of(suite, device, args.draft_options)
    sides = _select(sides, args)
    needed = {s.suite.model for s in sides} | {s.suite.drafter for s in sides if s.has_drafter}
    return sides, {folder: each for folder, each in checkpoints.items() if str(folder) in needed}


def default_max_engines() -> int:
    """A starting engine keeps one core busy."""
    by_memory = psutil.virtual_memory().available // _HOST_BYTES_AN_ENGINE
    return max(1, min(max(2, len(os.sched_getaffinity(0)) - 1), by_memory))


def describe(waves: Sequence[Sequence[Side]]) -> Iterator[str]:
    for number, wave in enumerate(waves, start=1):
        total = sum(side.memory_bytes for side in wave) / GIB
        yield f"Wave {number}: {len(wave)} engines, about {total:.1f} GiB"
        for side in wave:
            plugins = "accel" if side.role == "ours" else "''"
            yield f"  {side.label}, about {side.memory_bytes / GIB:.1f} GiB"
            yield f"    VLLM_PLUGINS={plugins} {shlex.join(server_command(side))}"
    for suite in {side.suite.name: side.suite for wave in waves for side in wave}.values():
        traffic = suite.traffic
        for case in traffic.cases:
            repeats = ", with repeated prompts" if traffic.repeats(case) else ""
            yield f"{suite.name}: {case}, {traffic.size(case.load)} requests a turn{repeats}"


def _pair(args: argparse.Namespace, name: str) -> Suite:
    prompts = read_prompts(args.prompts or DATA / "prompts.jsonl")
    if not args.prompts:
        prompts += read_prompts(DATA / "edits-and-languages.jsonl")
    prompts = spread(prompts, args.prompt_count or len(prompts))
    model = args.model or _MODEL
    shape = suites.read_shape(model)
    method, drafter = args.method, args.drafter
    if method == NO_DRAFTER and drafter:
        raise AccelError("--method none means no drafter. Remove --drafter, or --method.")
    if method not in ("mtp", NO_DRAFTER):
        if drafter is None and not Path(_DRAFTER).is_dir():
            raise AccelError(
                f"There is no {_DRAFTER} here. Give a drafter's folder with --drafter, or use "
                "--method none."
            )
        drafter = drafter or _DRAFTER
        method = suites.pair_drafter(shape, drafter, method)
    suite = _suite(args, name, model, shape, method, drafter, prompts)
    return replace(suite, widened_from=model) if name == WIDENED else suite


def _widen(suite: Suite, scratch: Path) -> tuple[Suite, dict[Path, Checkpoint]]:
    if suite.method not in ("eagle", NO_DRAFTER):
        raise AccelError("The suite `widened` takes an EAGLE drafter, or --method none.")
    model, drafter = scratch / "widened", scratch / "widened-eagle"
    config = suites.widened_config(suite.model)
    checkpoints = {model: Checkpoint(suite.model, config)}
    if suite.drafter:
        drafter_config = suites.widened_config(suite.drafter, is_drafter=True)
        checkpoints[drafter] = Checkpoint(suite.drafter, drafter_config)
        suite = replace(suite, drafter=str(drafter))
    return replace(suite, model=str(model), shape=Shape.of(config)), checkpoints


def _shape(args: argparse.Namespace, name: str) -> Suite:
    folder, method, drafter_folder = suites.find_shape(name)
    to_fp8 = name in FP8_FROM
    shape = suites.read_shape(str(folder), to_fp8, args.share_weights)
    if name not in DEFAULT_LOADS:
        name = Path(name).resolve().name
    drafter = str(drafter_folder) if drafter_folder else None
    suite = _suite(args, name, str(folder), shape, method, drafter, prompts=())
    if (depth := max(suite.depths)) > len(args.acceptance):
        raise AccelError(f"k={depth} needs {depth} rates. Give them with --acceptance.")
    if to_fp8:
        suite = replace(suite, engine_arguments=(_TO_FP8, *suite.engine_arguments))
    return replace(suite, acceptance=args.acceptance, shares_weights=args.share_weights)


def _suite(
    args: argparse.Namespace,
    name: str,
    model: str,
    shape: Shape,
    method: str,
    drafter: str | None,
    prompts: Sequence[Prompt],
) -> Suite:
    if drafter and method in BLOCK_METHODS:
        config = suites.read_config(drafter)
        layers = config.get("transformer_layer_config", config).get("num_hidden_layers", 1)
        shape = replace(shape, drafter_layers=layers)
    extra = [word for scope, words in args.engine_args if scope in (None, name) for word in words]
    if "--disable-log-stats" in (word.replace("_", "-") for word in extra):
        raise AccelError("Drafts are counted by vLLM's statistics. Remove --disable-log-stats.")
    return Suite(
        name=name,
        model=model,
        shape=shape,
        method=method,
        drafter=drafter,
        depths=_for_suite(name, args.depths, _DEPTHS),
        traffic=_traffic(args, name, shape, prompts),
        engine_arguments=tuple(extra),
    )


def _for_suite(name: str, option: Sequence[tuple[str | None, Any]], default: Any) -> Any:
    values = dict(option)
    return values.get(name, values.get(None, default))


def _traffic(
    args: argparse.Namespace, name: str, shape: Shape, prompts: Sequence[Prompt]
) -> Traffic:
    loads = _for_suite(name, args.loads, DEFAULT_LOADS.get(name, (1, 8)))
    cases = [
        Case(workload, load)
        for workload, only in _for_suite(name, args.workloads, [("sampled", None)])
        for load in ([only] if only else loads)
    ]
    workloads = {case.workload for case in cases}
    if (unfit := HISTORY if prompts else "json") in workloads:
        needs = "a shape" if prompts else "a tokenizer, which a shape lacks"
        raise AccelError(
            f"The workload {unfit} needs {needs}, so {name} cannot run it. Give each suite its "
            "own with --workloads SUITE=NAME."
        )
    history = args.history_tokens if HISTORY in workloads else 0
    longest = history + round(1.5 * args.prompt_tokens) + 3 * args.tokens
    if not prompts and longest > shape.max_positions:
        raise AccelError(
            f"The longest request has {longest} tokens, and {name} takes {shape.max_positions}. "
            "Lower --prompt-tokens, --tokens or --history-tokens."
        )
    return Traffic(
        mix=Mix(args.sampling, args.json_share, shape.vocab, has_tokenizer=bool(prompts)),
        cases=tuple(dict.fromkeys(cases)),
        turns=args.turns,
        requests=args.requests,
        tokens=args.tokens,
        prompts=interleave(prompts),
        prompt_tokens=0 if prompts else args.prompt_tokens,
        history_tokens=history,
    )


def _select(sides: list[Side], args: argparse.Namespace) -> list[Side]:
    def matching(patterns: Sequence[str]) -> set[str]:
        labels = set()
        for pattern in patterns:
            found = {s.label for s in sides if fnmatchcase(s.label, pattern)}
            found |= {s.label for s in sides if fnmatchcase(s.name, pattern)}
            if not found:
                names = ", ".join(dict.fromkeys(side.name for side in sides))
                raise AccelError(f"{pattern} matches no side. Choose from {names}, or SUITE/SIDE.")
            labels |= found
        return labels

    new = set()
    for name, base, options in args.new_side:
        if not re.fullmatch(r"\w[\w.+-]*", name) or any(side.name == name for side in sides):
            raise AccelError(
                f"--new-side {name}: choose a name that no side has, of letters, digits and dashes."
            )
        bases = matching([base])
        made = {s.suite.name: derive(s, name, options) for s in sides if s.label in bases}
        if len(made) < len(bases):
            raise AccelError(f"--new-side {name}: {base} matches several sides. Name one.")
        new |= {side.label for side in made.values()}
        # A suite's sides stay together.
        order = list(dict.fromkeys(side.suite.name for side in sides))
        sides = sorted([*sides, *made.values()], key=lambda side: order.index(side.suite.name))

    wanted = matching(args.sides) or {side.label for side in sides if side.usual}
    wanted = (wanted | new | matching(args.add)) - matching(args.skip)
    if not wanted:
        raise AccelError("--skip leaves no side to run. Skip fewer.")
    brief = matching(args.brief)
    return [replace(side, brief=side.label in brief) for side in sides if side.label in wanted]
