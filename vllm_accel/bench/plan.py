"""Turns the command's options into engines and waves."""

import argparse
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import psutil

from vllm_accel.bench import suites
from vllm_accel.bench.memory import GIB, Shape
from vllm_accel.bench.prompts import Prompt, interleave, read_prompts, spread
from vllm_accel.bench.server_engine import server_command
from vllm_accel.bench.shape_engine import driver_command
from vllm_accel.bench.sides import Side, derive, sides_of
from vllm_accel.bench.suites import (
    BLOCK_METHODS,
    DATA,
    DEFAULT_LOADS,
    NO_DRAFTER,
    PAIR,
    SERVING_LOADS,
    Suite,
)
from vllm_accel.bench.traffic import Traffic
from vllm_accel.bench.workloads import HISTORY, Case, Mix
from vllm_accel.errors import AccelError

_DEPTHS = (3, 5, 7)
_STEADY_PROMPTS = 60
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DRAFTER = "examples/smollm2-eagle"
_HOST_BYTES_AN_ENGINE = 6 * GIB


def plan_sides(
    args: argparse.Namespace, device: str, scratch: Path
) -> tuple[list[Side], dict[Path, Path]]:
    """The chosen sides, and the random drafters that they load: each folder, with its shape."""
    names = list(dict.fromkeys(args.suites or [PAIR]))
    if PAIR not in names and (args.model or args.drafter or args.method or args.prompts):
        raise AccelError("--model, --drafter, --method and --prompts need the suite `pair`.")
    if is_steady(args) and (args.workloads or args.sampling):
        raise AccelError(
            "--workloads and --sampling shape serving traffic, but --steady, --swing, --seconds "
            "and --phase-seconds choose steady greedy decoding. Run them apart."
        )
    chosen = [_pair(args) if name == PAIR else _shape(args, name) for name in names]
    labels = [suite.name for suite in chosen]
    if len(set(labels)) < len(labels):
        raise AccelError(f"Two suites share a name: {', '.join(labels)}. Rename a folder.")
    for scope, _ in (*args.depths, *args.loads, *args.engine_args, *args.workloads):
        if scope is not None and scope not in labels:
            raise AccelError(f"{scope}= names no suite of this run. Choose {', '.join(labels)}.")

    sides: list[Side] = []
    drafters = {}
    for suite in chosen:
        if suite.synthetic and suite.drafter and suite.method == "eagle3":
            folder = scratch / Path(suite.drafter).name
            drafters[folder] = Path(suite.drafter)
            suite = replace(suite, drafter=str(folder))
        sides += sides_of(suite, device, args.draft_options)
    sides = _select(sides, args)
    needed = {side.suite.drafter for side in sides if side.has_drafter}
    return sides, {folder: shape for folder, shape in drafters.items() if str(folder) in needed}


def is_steady(args: argparse.Namespace) -> bool:
    return bool(args.steady or args.swing or args.seconds or args.phase_seconds)


def default_max_engines() -> int:
    """A starting engine keeps one core busy."""
    by_memory = psutil.virtual_memory().available // _HOST_BYTES_AN_ENGINE
    return max(1, min(max(2, len(os.sched_getaffinity(0)) - 1), by_memory))


def describe(waves: Sequence[Sequence[Side]]) -> Iterator[str]:
    for number, wave in enumerate(waves, start=1):
        total = sum(side.memory_bytes for side in wave) / GIB
        yield f"Wave {number}: {len(wave)} engines, about {total:.1f} GiB"
        for side in wave:
            driven = side.suite.synthetic and not side.suite.traffic
            command = driver_command(side) if driven else server_command(side)
            plugins = "accel" if side.role == "ours" else "''"
            yield f"  {side.label}, about {side.memory_bytes / GIB:.1f} GiB"
            yield f"    VLLM_PLUGINS={plugins} {shlex.join(command)}"
    for suite in {side.suite.name: side.suite for wave in waves for side in wave}.values():
        if traffic := suite.traffic:
            for case in traffic.cases:
                repeats = ", with repeated prompts" if traffic.repeats(case) else ""
                yield f"{suite.name}: {case}, {traffic.size(case.load)} requests a turn{repeats}"


def _pair(args: argparse.Namespace) -> Suite:
    steady = is_steady(args)
    prompts = read_prompts(args.prompts or DATA / "prompts.jsonl")
    if not args.prompts and not steady:
        prompts += read_prompts(DATA / "edits-and-languages.jsonl")
    prompts = spread(prompts, args.prompt_count or (_STEADY_PROMPTS if steady else len(prompts)))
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
    shape = _with_drafter(shape, method, drafter)
    common = _common(args, PAIR, shape, prompts)
    if steady and max(common["loads"]) > len(prompts):
        raise AccelError(
            f"A load of {max(common['loads'])} needs as many prompts, and there are "
            f"{len(prompts)}. Lower it with --loads pair=N, or give more --prompts."
        )
    return Suite(PAIR, model, shape, method, drafter, prompts=tuple(prompts), **common)


def _shape(args: argparse.Namespace, name: str) -> Suite:
    folder, method, drafter_folder = suites.find_shape(name)
    name, drafter = Path(name).resolve().name, str(drafter_folder) if drafter_folder else None
    shape = _with_drafter(suites.read_shape(str(folder)), method, drafter)
    common = _common(args, name, shape)
    if (depth := max(common["depths"])) > len(args.acceptance):
        raise AccelError(f"k={depth} needs {depth} rates. Give them with --acceptance.")
    return Suite(name, str(folder), shape, method, drafter, acceptance=args.acceptance, **common)


def _with_drafter(shape: Shape, method: str, drafter: str | None) -> Shape:
    if drafter and method in BLOCK_METHODS:
        config = suites.read_config(drafter)
        layers = config.get("transformer_layer_config", config).get("num_hidden_layers", 1)
        return replace(shape, drafter_layers=layers)
    return shape


def _common(
    args: argparse.Namespace, name: str, shape: Shape, prompts: Sequence[Prompt] = ()
) -> dict[str, Any]:
    def pick(option: Sequence[tuple[str | None, Any]], default: Any) -> Any:
        values = dict(option)
        return values.get(name, values.get(None, default))

    extra = [word for scope, words in args.engine_args if scope in (None, name) for word in words]
    if "--disable-log-stats" in (word.replace("_", "-") for word in extra):
        raise AccelError("Drafts are counted by vLLM's statistics. Remove --disable-log-stats.")
    steady = is_steady(args)
    loads = pick(args.loads, (DEFAULT_LOADS if steady else SERVING_LOADS).get(name, (1, 8)))
    traffic = None
    if not steady:
        cases = [
            Case(workload, load)
            for workload, only in pick(args.workloads, [("sampled", None)])
            for load in ([only] if only else loads)
        ]
        traffic = _traffic(args, name, shape, prompts, tuple(dict.fromkeys(cases)))
        loads = tuple(sorted({case.load for case in cases}))
    return {
        "loads": loads,
        "depths": pick(args.depths, _DEPTHS),
        "tokens": args.tokens,
        "engine_arguments": tuple(extra),
        "traffic": traffic,
    }


def _traffic(
    args: argparse.Namespace,
    name: str,
    shape: Shape,
    prompts: Sequence[Prompt],
    cases: tuple[Case, ...],
) -> Traffic:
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
        cases=cases,
        turns=args.turns or 1,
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
    able = {s.label for s in sides if s.suite.synthetic and len(s.suite.loads) > 1}
    swinging = matching(args.swing) & wanted & able
    if args.swing and not swinging:
        raise AccelError("--swing needs a side that runs, of a shape with two loads or more.")
    brief = matching(args.brief)
    chosen = [side for side in sides if side.label in wanted]
    return [replace(s, swings=s.label in swinging, brief=s.label in brief) for s in chosen]
