"""Prometheus series. The front end fetches them each time vLLM logs its statistics.

So a step carries nothing extra, and --disable-log-stats stops them with vLLM's own.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from prometheus_client import Counter

from vllm_accel.logger import logger

# Not "vllm:": vLLM unregisters such names.
PREFIX = "vllm_accel:"
SERIES = {
    "steps": ("Passes, by role and graph mode.", ("role", "mode")),
    "fallbacks": ("Steps that the round graph did not take.", ("reason",)),
    "target_tokens": ("Token rows that the target ran, real or padding.", ("kind",)),
    "depth_steps": ("Steps, by the drafts made for each request.", ("depth",)),
    "tree_steps": ("Steps that verified trees, by the nodes of each.", ("nodes",)),
    "drafts_verified": ("Drafts that were verified, with lookup on.", ("source",)),
    "drafts_accepted": ("Drafts that were accepted, with lookup on.", ("source",)),
    "host_waits": ("Waits of the host for exact sequence lengths.", ()),
}

Sample = tuple[str, tuple[str, ...], int]  # series, label values, amount


def _totals(report: Mapping[str, Any]) -> Iterator[Sample]:
    for role, modes in report["steps"].items():
        for mode, count in modes.items():
            yield "steps", (role, mode), count
    by_one_label = {
        "fallbacks": report["fallbacks"],
        "target_tokens": report["target_tokens"],
        "depth_steps": report["depths"],
        "tree_steps": report["trees"],
    }
    for series, counts in by_one_label.items():
        for label, count in counts.items():
            yield series, (label,), count
    for source, counts in report["draft_sources"].items():
        yield "drafts_verified", (source,), counts["drafts"]
        yield "drafts_accepted", (source,), counts["accepted"]
    yield "host_waits", (), report["host_waits"]


class Increments:
    """The worker's end. It gives each count out once, as several API servers' series add up."""

    def __init__(self) -> None:
        self._given: dict[tuple[str, tuple[str, ...]], int] = {}

    def take(self, report: Mapping[str, Any]) -> list[Sample]:
        samples = []
        for series, labels, total in _totals(report):
            samples.append((series, labels, total - self._given.get((series, labels), 0)))
            self._given[series, labels] = total
        return samples


@cache
def _counter(series: str) -> Counter:
    meaning, labels = SERIES[series]
    return Counter(PREFIX + series, meaning, ("model_name", "engine", *labels))


async def publish(client: Any) -> None:
    """The front end's end. `client` is vLLM's `AsyncLLM`."""
    try:
        # The client's own `collective_rpc` drops the answers of all engines but the first.
        engines = await client.engine_core.call_utility_all_async("collective_rpc", "accel_metrics")
    except Exception as error:  # Raising would end vLLM's logging task for good.
        logger.warning("vllm_accel: the metrics were not updated: %s", error)
        return
    for workers in engines:
        engine, samples = workers[-1]  # ranks step together, and only the last stage drafts
        for series, labels, amount in samples:
            counter = _counter(series)
            counter.labels(client.model_config.served_model_name, engine, *labels).inc(amount)
