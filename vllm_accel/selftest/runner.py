"""Runs the checks one by one, and starts new processes after one that has broken its own."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from vllm_accel.errors import AccelError
from vllm_accel.selftest.process import OpenSuite, Ranks, Reply
from vllm_accel.selftest.registry import Description
from vllm_accel.selftest.report import Report, Result

# Importing vLLM with no cached bytecode, on a busy host, can take minutes.
_START_SECONDS = 600
_START = Description("start", "everything", "run `vllm-accel doctor`, and mend what it reports")


def run_checks(
    report: Report, open_suite: OpenSuite, only: Sequence[str], timeout: float
) -> Iterator[Result]:
    """Fill `report`, and yield each result as it comes. `only` holds parts of names."""
    with TemporaryDirectory(prefix="vllm-accel-selftest-") as folder:

        def start(count: int) -> Ranks:
            return Ranks(open_suite, count, Path(mkdtemp(dir=folder)), _START_SECONDS)

        for result in _results(report, start, only, timeout):
            report.checks.append(result)
            yield result


def _results(
    report: Report, start: Callable[[int], Ranks], only: Sequence[str], timeout: float
) -> Iterator[Result]:
    began = time.monotonic()
    with closing(start(1)) as first:
        if first.started.status == "failed":
            yield _result(_START, first.started, began)
            return
        report.device = first.started.message
        chosen = _select(first.started.descriptions, only)
        alone = [check for check in chosen if not check.all_ranks]
        yield from _run_all(alone, first, lambda: start(1), timeout)
    together = [check for check in chosen if check.all_ranks]
    if report.devices > 1:
        yield from _run_all(together, None, lambda: start(report.devices), timeout)
        return
    for check in together:
        yield _result(check, Reply("skipped", "It needs --devices 2 or more."), time.monotonic())


def _run_all(
    checks: list[Description], ranks: Ranks | None, start: Callable[[], Ranks], timeout: float
) -> Iterator[Result]:
    try:
        for check in checks:
            ranks = ranks or start()
            began = time.monotonic()
            # Processes that could not start are not started again for each further check.
            if ranks.started.status == "failed":
                yield _result(check, ranks.started, began)
                continue
            reply = ranks.run(check.name, timeout)
            yield _result(check, reply, began)
            if not reply.usable:
                ranks.close()
                ranks = None
    finally:
        if ranks is not None:
            ranks.close()


def _select(checks: Sequence[Description], only: Sequence[str]) -> list[Description]:
    for part in only:
        if not any(part in check.name for check in checks):
            groups = ", ".join(dict.fromkeys(check.name.partition(".")[0] for check in checks))
            raise AccelError(f"--only {part}: no check has that in its name. Try one of {groups}.")
    return [check for check in checks if not only or any(part in check.name for part in only)]


def _result(check: Description, reply: Reply, began: float) -> Result:
    seconds = round(time.monotonic() - began, 1)
    return Result(
        check.name, reply.status, seconds, reply.message, check.breaks, check.avoid, reply.details
    )
