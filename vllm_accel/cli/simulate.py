"""Run a command, and its child processes, on simulated Ascend NPUs."""

import argparse
import dataclasses
import os
import signal
import sys

from vllm_accel.errors import AccelError
from vllm_accel.simulator import environment
from vllm_accel.simulator.environment import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, meaning, default in (
        ("--devices", "how many NPUs there are", Options.devices),
        ("--memory-mib", "the memory of each NPU, in MiB", Options.memory_mib),
        ("--stream-quota", "the streams of each NPU; a graph holds one", Options.stream_quota),
    ):
        parser.add_argument(flag, metavar="N", help=f"{meaning} (default: {default})")
    parser.add_argument(
        "--lazy",
        action="store_const",
        const="1",
        help="run no kernel until the host waits for it, which exposes races",
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="-- COMMAND...")


def run(args: argparse.Namespace) -> int:
    """Becomes the command, so that its signals and its exit status are the caller's to see."""
    command = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not command:
        raise AccelError("Name a command to run, as in: vllm-accel simulate -- vllm serve MODEL")
    environ = environment.simulated(os.environ)
    for field in dataclasses.fields(Options):
        if (value := getattr(args, field.name)) is not None:
            environ[environment.PREFIX + field.name.upper()] = value
    options = Options.read(environ)
    environment.check_installed()
    print(
        f"vllm-accel: this is a simulation of {options.devices} Ascend NPU(s) on the CPU. "
        "Its speed says nothing about a real device.",
        file=sys.stderr,
        flush=True,
    )
    # Python ignores these two, and a program inherits what is ignored.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environ)
    except OSError as error:
        raise AccelError(
            f"Cannot run {command[0]!r}: {error.strerror}. Check its name and your PATH."
        ) from None
