"""Check versions, drivers, plugins and variables. With a model, also print its capture plan."""

import argparse

from vllm_accel.doctor.dry_run import dry_run
from vllm_accel.doctor.installation import check_installation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--device", help="the device that must be there, as in `vllm serve`")
    parser.add_argument(
        "serve",
        nargs=argparse.REMAINDER,
        metavar="MODEL [FLAG...]",
        help="what you would give `vllm serve`",
    )


def run(args: argparse.Namespace) -> int:
    serve = [word for word in args.serve if word not in ("--", "--json")]
    if args.device is not None:
        serve += ["--device", args.device]
    report = dry_run(serve)
    report.checks[:0] = check_installation()
    print(report.as_json() if args.json or "--json" in args.serve else report.as_text())
    return 0 if report.ok else 1
