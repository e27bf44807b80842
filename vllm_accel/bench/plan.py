"""Turns the command's options into engines and waves."""

import argparse
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import psutil

from vllm_accel.bench import suites
from vllm_accel.bench.memory import GIB
from vllm_accel.bench.prompts import read_prompts, spread
from vllm_accel.bench.server_engine import server_command
from vllm_accel.bench.shape_engine import driver_command
from vllm_accel.bench.sides import Side, sides_of
from vllm_accel.bench.suites import DATA, DEFAULT_LOADS, PAIR, Suite
from vllm_accel.errors import AccelError

_DEPTHS = (3, 5, 7)
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DRAFTER = "examples/smollm2-eagle"
_HOST_BYTES_AN_ENGINE = 6 * GIB


def plan_sides(
    args: argparse.Namespace, device: str, scratch: Path
) -> tuple[list[Side], dict[Path, Path]]:
    """The chosen sides, and the random heads that they load: each folder, with its shape."""
    names = list(dict.fromkeys(args.suites or [PAIR]))
    if PAIR not in names and (args.model or args.drafter or args.method or args.prompts):
        raise AccelError("--model, --drafter, --method and --prompts need the suite `pair`.")
    chosen = [_pair(args) if name == PAIR else _shape(args, name) for name in names]
    labels = [suite.name for suite in chosen]
    if len(set(labels)) < len(labels):
        raise AccelError(f"Two suites share a name: {', '.join(labels)}. Rename a folder.")
    for scope, _ in (*args.depths, *args.loads, *args.engine_args):
        if scope is not None and scope not in labels:
            raise AccelError(f"{scope}= names no suite of this run. Choose {', '.join(labels)}.")

    sides: list[Side] = []
    heads = {}
    for suite in chosen:
        if suite.synthetic and suite.drafter:
            folder = scratch / Path(suite.drafter).name
            heads[folder] = Path(suite.drafter)
            suite = replace(suite, drafter=str(folder))
        sides += sides_of(suite, device, args.draft_options)
    sides = _select(sides, args)
    needed = {side.suite.drafter for side in sides if side.depth}
    return sides, {folder: shape for folder, shape in heads.items() if str(folder) in needed}


def default_max_engines() -> int:
    """A starting engine keeps one core busy."""
    by_memory = psutil.virtual_memory().available // _HOST_BYTES_AN_ENGINE
    return max(1, min(max(2, len(os.sched_getaffinity(0)) - 1), by_memory))


def describe(waves: Sequence[Sequence[Side]]) -> Iterator[str]:
    for number, wave in enumerate(waves, start=1):
        total = sum(side.memory_bytes for side in wave) / GIB
        yield f"Wave {number}: {len(wave)} engines, about {total:.1f} GiB"
        for side in wave:
            command = driver_command(side) if side.suite.synthetic else server_command(side)
            plugins = "accel" if side.role == "ours" else "''"
            yield f"  {side.label}, about {side.memory_bytes / GIB:.1f} GiB"
            yield f"    VLLM_PLUGINS={plugins} {shlex.join(command)}"


def _pair(args: argparse.Namespace) -> Suite:
    prompts = spread(read_prompts(args.prompts or DATA / "prompts.jsonl"), args.prompt_count)
    model = args.model or _MODEL
    shape = suites.read_shape(model)
    method, drafter = args.method, args.drafter
    if method != "mtp":
        if drafter is None and not Path(_DRAFTER).is_dir():
            raise AccelError(f"There is no {_DRAFTER} here. Give a head's folder with --drafter.")
        drafter = drafter or _DRAFTER
        method = suites.pair_drafter(shape, drafter, method)
    common = _common(args, PAIR)
    if max(common["loads"]) > len(prompts):
        raise AccelError(
            f"A load of {max(common['loads'])} needs as many prompts, and there are "
            f"{len(prompts)}. Lower it with --loads pair=N, or give more --prompts."
        )
    return Suite(PAIR, model, shape, method, drafter, prompts=tuple(prompts), **common)


def _shape(args: argparse.Namespace, name: str) -> Suite:
    folder, head = suites.find_shape(name)
    common = _common(args, folder.name)
    if (depth := max(common["depths"])) > len(args.acceptance):
        raise AccelError(f"k={depth} needs {depth} rates. Give them with --acceptance.")
    method, drafter = ("eagle3", str(head)) if head else ("mtp", None)
    shape = suites.read_shape(str(folder))
    return Suite(
        folder.name, str(folder), shape, method, drafter, acceptance=args.acceptance, **common
    )


def _common(args: argparse.Namespace, name: str) -> dict[str, Any]:
    def pick(option: Sequence[tuple[str | None, Any]], default: Any) -> Any:
        values = dict(option)
        return values.get(name, values.get(None, default))

    extra = [word for scope, words in args.engine_args if scope in (None, name) for word in words]
    if "--disable-log-stats" in (word.replace("_", "-") for word in extra):
        raise AccelError("Drafts are counted by vLLM's statistics. Remove --disable-log-stats.")
    return {
        "loads": pick(args.loads, DEFAULT_LOADS.get(name, (1, 8))),
        "depths": pick(args.depths, _DEPTHS),
        "tokens": args.tokens,
        "engine_arguments": tuple(extra),
    }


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

    wanted = matching(args.sides) or {side.label for side in sides if not side.variant}
    wanted = (wanted | matching(args.add)) - matching(args.skip)
    if not wanted:
        raise AccelError("--skip leaves no side to run. Skip fewer.")
    able = {s.label for s in sides if s.suite.synthetic and len(s.suite.loads) > 1}
    swinging = matching(args.swing) & wanted & able
    if args.swing and not swinging:
        raise AccelError("--swing needs a side that runs, of a shape with two loads or more.")
    return [replace(s, swings=s.label in swinging) for s in sides if s.label in wanted]
