"""The `vllm-accel` command."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from vllm_accel.errors import AccelError

# Each has a module here with `add_arguments(parser)` and `run(args)`.
_COMMANDS = {
    "doctor": "check this installation, and a command line for `vllm serve`",
    "selftest": "check the device's operators, kernels and graphs against the CPU",
    "simulate": "run a command on simulated Ascend NPUs",
    "bench": "compare speed with stock vLLM, side by side",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-accel", description="Tools of vllm_accel. To serve a model, run `vllm serve`."
    )
    parser.add_argument("--version", action="version", version=version("vllm-accel"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        module = import_module(f"vllm_accel.cli.{name}")
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except AccelError as error:
        print(f"vllm-accel: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
