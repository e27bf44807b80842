"""Check versions, drivers, plugins and variables. With a model, also print its plan and gains."""

import argparse
import os
import sys

from vllm_accel.doctor.cards import CARDS, MAX_DEVICES, Card, card_named
from vllm_accel.doctor.dry_run import dry_run
from vllm_accel.doctor.installation import check_installation
from vllm_accel.errors import AccelError
from vllm_accel.platform.selection import DEVICE_VARIABLE
from vllm_accel.simulator import environment


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--device", help="the device that must be there, as in `vllm serve`")
    parser.add_argument(
        "--plan-for",
        metavar="CARD",
        help="plan for a card or chip that this machine need not have: "
        + ", ".join(card.name for card in CARDS),
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_flags(parser)
    parser.add_argument(
        "serve",
        nargs=argparse.REMAINDER,
        metavar="MODEL [FLAG...]",
        help="what you would give `vllm serve`",
    )


def run(args: argparse.Namespace) -> int:
    # Our flags may also follow the model.
    parser = argparse.ArgumentParser("vllm-accel doctor", add_help=False, allow_abbrev=False)
    _add_flags(parser)
    args, serve = parser.parse_known_args([word for word in args.serve if word != "--"], args)
    card = None if args.plan_for is None else card_named(args.plan_for)
    installation = list(check_installation(with_drivers=card is None))
    if card is not None:
        if (args.device or "auto").lower() not in ("auto", card.device):
            raise AccelError(f"{card.name} is no {args.device} device. Leave --device out.")
        _stand_in_for(card)
    if args.device is not None:
        serve += ["--device", args.device]
    report = dry_run(serve, card)
    report.checks[:0] = installation
    print(report.as_json() if args.json else report.as_text())
    return 0 if report.ok else 1


def _stand_in_for(card: Card) -> None:
    """Prepare the environment of the dry run's process."""
    if card.device == "cuda":
        # vLLM inspects models in processes of its own, which must not insist on a device.
        os.environ.pop(DEVICE_VARIABLE, None)
        return
    os.environ[DEVICE_VARIABLE] = card.device
    environment.check_installed()
    os.environ.update(environment.simulated(os.environ))
    os.environ[environment.PREFIX + "DEVICES"] = str(MAX_DEVICES["npu"])
    os.environ[environment.PREFIX + "MEMORY_MIB"] = str(card.memory_gib << 10)
    # A spawned process takes this one's module path in place of its own.
    sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)
