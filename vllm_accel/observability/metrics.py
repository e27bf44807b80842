"""Prometheus series. The front end fetches them each time vLLM logs its statistics.

So a step carries nothing extra, and --disable-log-stats stops them with vLLM's own.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from math import isnan, nan
from typing import Any

from prometheus_client import Counter, Gauge

from vllm_accel.config.options import SpeculationOptions
from vllm_accel.logger import logger

# Not "vllm:": vLLM unregisters such names.
PREFIX = "vllm_accel:"
SERIES = {
    "steps": ("Passes, by role and graph mode.", ("role", "mode")),
    "fallbacks": ("Steps that did not take the fast path.", ("reason",)),
    "target_tokens": ("Token rows that the target ran, real or padding.", ("kind",)),
    "depth_steps": ("Steps, by the drafts made for each request.", ("depth",)),
    "tree_steps": ("Steps that verified trees, by the nodes of each.", ("nodes",)),
    "drafts_verified": ("Drafts that were verified, with lookup on.", ("source",)),
    "drafts_accepted": ("Drafts that were accepted, with lookup on.", ("source",)),
    "host_waits": ("Waits of the host for exact sequence lengths.", ()),
}
# Each is a ratio over the last interval, and NaN if that had nothing to measure.
GAUGES = {
    "estimated_speedup": "Decoding speed over that at depth 0, by the depth policy's costs.",
    "fast_path_share": "The share of decode steps that took the fast path.",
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
    """Runs in the worker. It returns each count once, since several API servers' series add up."""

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


@cache
def _gauge(name: str) -> Gauge:
    labels = ("model_name", "engine")
    return Gauge(PREFIX + name, GAUGES[name], labels, multiprocess_mode="mostrecent")


# Each API server keeps the totals that it last saw, so each gets a whole interval.
_last_totals: dict[tuple[str, str, int], Sequence[float]] = {}


def _set_ratio(name: str, model: str, engine: int, totals: Sequence[float]) -> float:
    """`totals` are the numerator and the denominator, summed since the engine started."""
    last = _last_totals.get((name, model, engine), (0, 0))
    _last_totals[name, model, engine] = totals
    ratio = (totals[0] - last[0]) / (totals[1] - last[1]) if totals[1] > last[1] else nan
    _gauge(name).labels(model, engine).set(ratio)
    return ratio


async def publish(client: Any) -> None:
    """Runs in the API server. `client` is vLLM's `AsyncLLM`."""
    # The client's own `collective_rpc` drops the answers of all engines but the first.
    ask_engines = client.engine_core.call_utility_all_async
    auto_depth = SpeculationOptions.of(client.vllm_config).auto_depth
    try:
        times = await ask_engines("accel_speedup") if auto_depth else None
        engines = await ask_engines("collective_rpc", "accel_metrics")
    except Exception as error:  # Raising would end vLLM's logging task for good.
        logger.warning("vllm_accel: the metrics were not updated: %s", error)
        return
    model = client.model_config.served_model_name
    for position, workers in enumerate(engines):
        # Ranks step together, and only the last stage drafts.
        engine, samples, decode_steps = workers[-1]
        for series, labels, amount in samples:
            _counter(series).labels(model, engine, *labels).inc(amount)
        share = _set_ratio("fast_path_share", model, engine, decode_steps)
        speedup = _set_ratio("estimated_speedup", model, engine, times[position]) if times else nan
        if not isnan(share):
            logger.info(
                "vllm_accel: Engine %03d: %sFast path: %.1f%% of decode steps",
                engine,
                "" if isnan(speedup) else f"Estimated speed-up: {speedup:.2f}x, ",
                100 * share,
            )
