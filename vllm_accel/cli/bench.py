"""Start stock vLLM and ours side by side, and write a table, JSON and a plot of their speed."""

import argparse
import json
import math
import re
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from vllm_accel.bench.workloads import STEADY, WORKLOADS
from vllm_accel.errors import AccelError
from vllm_accel.platform.selection import expected_device

# Llama-3.1-8B with EAGLE-3, as reported in github.com/vllm-project/vllm/issues/20780.
_ACCEPTANCE = "0.79,0.57,0.43,0.29,0.24,0.14,0.08"
_DRY_RUN_GIB = 78
# The estimates are not exact.
_USABLE_SHARE = 0.97
# The flags that `--help` shows.
_FIRST_FLAGS = {"suites", "--model", "--drafter", "--method", "--prompts", "--loads", "--sides"}
_FIRST_FLAGS |= {"--engine-args", "-o", "--dry-run", "--help-all"}


def add_arguments(parser: argparse.ArgumentParser, show_all: bool = False) -> None:
    def add(*names: str, **settings: Any) -> None:
        if not show_all and names[0] not in _FIRST_FLAGS:
            settings["help"] = argparse.SUPPRESS
        parser.add_argument(*names, **settings)

    def add_scoped(name: str, parse: Callable[[str], Any], metavar: str, help: str) -> None:
        add(name, type=_scoped(parse), action="append", default=[], metavar=metavar, help=help)

    def add_globs(name: str, help: str) -> None:
        add(name, type=_words, action="extend", default=[], metavar="GLOB,..", help=help)

    add(
        "suites",
        nargs="*",
        metavar="SUITE",
        help="pair (the default) serves --model, and widened does so at an 8B model's cost. These "
        "have random weights: llama-1b, llama-8b, llama-8b-fp8, qwen3-8b, qwen3-8b-dflash, "
        "qwen3-8b-dspark, qwen3-30b-a3b-fp8, qwen3.5-9b, qwen3.5-35b-a3b-fp8, or a config's folder",
    )
    add("--model", help="a folder or Hub name (HuggingFaceTB/SmolLM2-135M-Instruct)")
    add("--drafter", help="a folder or Hub name (examples/smollm2-eagle)")
    add(
        "--method",
        choices=("eagle", "eagle3", "mtp", "dflash", "dspark", "none"),
        metavar="METHOD",
        help="mtp for the model's own drafter, or none (by default, read from the drafter)",
    )
    add("--prompts", type=Path, metavar="FILE", help="JSON lines or text lines (a built-in set)")
    add_scoped("--loads", _counts, "N,..", "requests in flight; SUITE=N,.. is for one suite")
    add_globs("--sides", "only these engines, as in 'ours-auto,stock-k3'")
    add_scoped("--engine-args", shlex.split, "FLAGS", "as in --engine-args='--dtype float16'")
    add("-o", "--output", type=Path, metavar="DIR", help="default: bench-results/<date and time>")
    add("--dry-run", action="store_true", help="print the engines' commands; needs no device")
    add("--help-all", action="store_true", help="show every flag")

    add("--device", type=str.lower, choices=("auto", "cuda", "npu"), default="auto")
    add("--report", type=Path, nargs="+", metavar="JSON", help="merge and render earlier results")
    add_scoped("--depths", _counts, "K,..", "default: 3,5,7")
    add_globs("--add", "these sides too, as in 'ours-auto-lean'")
    add_globs("--skip", "all sides but these")
    add_globs("--brief", "these sides run the first workload only")
    add(
        "--new-side",
        nargs=3,
        action=_NewSide,
        default=[],
        metavar=("NAME", "BASE", "JSON"),
        help="also run the side BASE with these vLLM flags merged in, as in "
        """--new-side no-lookup ours-auto '{"speculative-config": {"lookup": false}}'""",
    )
    add(
        "--draft-options",
        type=_json_object,
        default={},
        metavar="JSON",
        help="added to the speculative config of ours and tuned stock; null removes a key",
    )

    add_scoped("--workloads", _workloads, "NAME,..", f"{', '.join(WORKLOADS)}; NAME@N for load N")
    add(
        "--steady",
        action="append_const",
        dest="workloads",
        const=(None, [(STEADY, None)]),
        help="the same as --workloads steady",
    )
    add(
        "--sampling",
        type=_json_object,
        default={},
        metavar="JSON",
        help='settings for every request, over {"temperature": 0.7, "top_p": 0.9}',
    )
    add("--json-share", type=_share, default=1.0, metavar="X", help="of the json workload (1)")
    add("--tokens", type=_count, default=128, metavar="N", help="new tokens a request (128)")
    add("--turns", type=_count, default=1, metavar="N", help="turns for each cell (1)")
    add("--requests", type=_count, default=8, metavar="N", help="a turn measures N × √load (8)")
    add("--prompt-count", type=_count, metavar="N", help="the most prompts to use (all)")
    add("--tie-margin", type=_positive, default=0.5, metavar="LOGIT", help="default: 0.5")
    add("--prompt-tokens", type=_count, default=1024, metavar="N", help="a shape's mean (1024)")
    add("--history-tokens", type=_count, default=16384, metavar="N", help="default: 16384")
    add("--acceptance", type=_rates, default=_ACCEPTANCE, metavar="R,..", help=_ACCEPTANCE)

    add(
        "--share-weights",
        action="store_true",
        help="a shape's layers reuse four copies of each large weight, so more sides fit a wave",
    )
    add("--memory", type=_positive, metavar="GIB", help="for a wave (what the device has free)")
    add("--max-engines", type=_count, metavar="N", help="in a wave (by cores and host memory)")
    add("--start-timeout", type=_positive, default=600, metavar="S", help="default: 600")
    add("--timeout", type=_positive, default=120, metavar="S", help="for one answer (120)")
    add("--time-limit", type=_positive, default=math.inf, metavar="S", help="begin no cell later")


def run(args: argparse.Namespace) -> int:
    if args.help_all:
        parser = argparse.ArgumentParser(prog="vllm-accel bench", description=__doc__)
        add_arguments(parser, show_all=True)
        parser.print_help()
        return 0
    if args.report:
        return _report(args)
    # Unwind on SIGTERM as on Ctrl-C, so that what has been measured gets written.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as scratch:
            return _measure(args, Path(scratch))
    finally:
        signal.signal(signal.SIGTERM, previous)


def _measure(args: argparse.Namespace, scratch: Path) -> int:
    from vllm_accel.bench import plan
    from vllm_accel.bench.device import Device
    from vllm_accel.bench.memory import GIB
    from vllm_accel.bench.server_engine import Settings
    from vllm_accel.bench.waves import pack

    kind = expected_device(args.device)
    sides, checkpoints = plan.plan_sides(args, kind, scratch)
    max_engines = args.max_engines or plan.default_max_engines()
    if args.dry_run:
        gib = args.memory or _DRY_RUN_GIB
        waves = pack(sides, int(gib * GIB), max_engines)
        print(f"For a {kind} device, with up to {gib:g} GiB and {max_engines} engines a wave:")
        print("\n".join(plan.describe(waves)))
        return 0

    from vllm_accel.bench.compare import is_sound
    from vllm_accel.bench.driver import Driver
    from vllm_accel.bench.random_weights import write_random_drafter
    from vllm_accel.bench.table import render
    from vllm_accel.simulator import control

    device = Device(kind, simulated=control.is_active())
    memory = args.memory * GIB if args.memory else _USABLE_SHARE * device.free_bytes()
    waves = pack(sides, int(memory), max_engines)
    output = _make_output(args)
    print(f"Measuring on {device.info.name}. Results and logs go to {output}.", file=sys.stderr)
    for folder, (source, widened) in checkpoints.items():
        if widened:
            from vllm_accel.bench.widen import write_widened

            print(f"Widening {source}.", file=sys.stderr)
            write_widened(source, widened, folder, "cuda" if kind == "cuda" else "cpu")
            device.release()
        else:
            write_random_drafter(Path(source), folder)
    settings = Settings(
        device=kind,
        start_timeout=args.start_timeout,
        timeout=args.timeout,
        tie_margin=args.tie_margin,
        time_limit=args.time_limit,
    )
    driver = Driver(sides, device, settings, output, scratch)
    driver.run_waves(waves)
    print(render([driver.run]), end="")
    return 0 if is_sound(driver.run) else 1


def _report(args: argparse.Namespace) -> int:
    from vllm_accel.bench.report import write_report
    from vllm_accel.bench.results import read_runs
    from vllm_accel.bench.table import render

    runs = read_runs(args.report)
    output = _make_output(args)
    write_report(runs, output)
    print(render(runs), end="")
    print(f"Wrote {output}.", file=sys.stderr)
    return 0


def _make_output(args: argparse.Namespace) -> Path:
    output: Path = args.output or Path("bench-results", time.strftime("%Y-%m-%d-%H%M%S"))
    try:
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output).close()
    except OSError as error:
        raise AccelError(f"{output}: {error.strerror}. Choose another --output.") from error
    return output


def _checked(parse: Callable[[str], Any], test: Callable[[Any], bool], what: str) -> Any:
    def convert(text: str) -> Any:
        try:
            if test(value := parse(text)):
                return value
        except (RecursionError, ValueError):
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}")

    return convert


_count = _checked(int, lambda n: n > 0, "a whole number above 0")
_positive = _checked(float, lambda x: 0 < x < math.inf, "a number above 0")
_share = _checked(float, lambda x: 0 < x <= 1, "a share above 0 and up to 1")
_json_object = _checked(json.loads, lambda value: isinstance(value, dict), "a JSON object")
_flags = _checked(
    json.loads,
    lambda flags: (
        isinstance(flags, dict)
        and all(
            isinstance(v, dict) for k, v in flags.items() if k.endswith("config") and v is not None
        )
    ),
    'an object of vLLM flags, such as {"speculative-config": {"lookup": false}}',
)
_rates = _checked(
    lambda text: tuple(map(float, text.split(","))),
    lambda rates: all(1 >= a >= b >= 0 for a, b in zip(rates, (*rates[1:], 0), strict=True)),
    "a list of rates from 1 to 0 that never rise",
)


def _words(text: str) -> list[str]:
    return text.split(",")


def _counts(text: str) -> tuple[int, ...]:
    return tuple(sorted(set(map(_count, text.split(",")))))


def _workloads(text: str) -> list[tuple[str, int | None]]:
    """Each workload, with its load if it names one."""
    items = [item.strip().partition("@") for item in text.split(",")]
    for name, _, _ in items:
        if name not in WORKLOADS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(WORKLOADS)}")
    return [(name, _count(load) if at else None) for name, at, load in items]


class _NewSide(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[Any] | None,
        option_string: str | None = None,
    ) -> None:
        assert isinstance(values, list)
        name, base, flags = values
        try:
            namespace.new_side = [*namespace.new_side, (name, base, _flags(flags))]
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from error


def _scoped(parse: Callable[[str], Any]) -> Callable[[str], tuple[str | None, Any]]:
    """Parse `VALUE` or `SUITE=VALUE`."""

    def option(text: str) -> tuple[str | None, Any]:
        if scoped := re.fullmatch(r"([^\s=-][^=]*)=(.*)", text, re.DOTALL):
            return scoped[1], parse(scoped[2])
        return None, parse(text)

    return option
