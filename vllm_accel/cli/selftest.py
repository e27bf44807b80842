"""Compare the device's operators, kernels, sampling, graphs and collectives with the CPU."""

import argparse
import os
import sys
from dataclasses import asdict

from vllm_accel.doctor.installation import check_installation
from vllm_accel.platform.selection import DEVICE_VARIABLE, DEVICES
from vllm_accel.selftest.device import device_suite
from vllm_accel.selftest.report import Report
from vllm_accel.selftest.runner import run_checks
from vllm_accel.simulator import control


def _positive(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 10**6):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to 999999, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        type=str.lower,
        choices=("auto", *sorted(DEVICES)),
        default="auto",
        help="the kind of device, as in `vllm serve`",
    )
    parser.add_argument(
        "--devices",
        type=_positive,
        default=1,
        metavar="N",
        help="also check the collectives between the first N visible devices",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--only",
        nargs="+",
        action="extend",
        default=[],
        metavar="TEXT",
        help="run only the checks that have one of these in their name",
    )
    parser.add_argument(
        "--timeout",
        type=_positive,
        default=180,
        metavar="SECONDS",
        help="count a check as hung after this long (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    if args.device != "auto":
        os.environ[DEVICE_VARIABLE] = args.device
    report = Report(control.is_active(), args.devices, list(map(asdict, check_installation())))
    progress = sys.stderr if args.json else sys.stdout
    for result in run_checks(report, device_suite, args.only, args.timeout):
        print(result.as_text(), file=progress, flush=True)
    print(report.summary(), file=progress)
    if args.json:
        print(report.as_json())
    return 0 if report.ok else 1
