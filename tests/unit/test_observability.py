import asyncio
import json
import logging
import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock, patch

import pytest
from prometheus_client import REGISTRY
from vllm.config import CUDAGraphMode
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_accel.compat import front_end as front_end_compat
from vllm_accel.observability import metrics, startup
from vllm_accel.observability.counters import StepCounters
from vllm_accel.observability.coverage import CaptureCost, Coverage

ROOT = Path(__file__).parents[2]


class Engine:
    def __init__(self, index):
        self.index, self.counters, self.increments = index, StepCounters(), metrics.Increments()
        self.counters.tokens(100, 200)  # warm-up
        self.counters.start()

    def step(self):
        self.counters.step("target", CUDAGraphMode.PIECEWISE)
        self.counters.fallback("prefill")
        self.counters.depth(3)
        self.counters.tokens(5, 8)
        self.counters.host_wait()

    def answer(self):
        sources = {"lookup": {"drafts": 9, "accepted": 4}}
        samples = self.increments.take({**self.counters.as_dict(), "draft_sources": sources})
        return json.loads(json.dumps([(self.index, samples)]))  # tuples arrive as lists


def publish(model, *engines):
    call = AsyncMock(return_value=[engine.answer() for engine in engines])
    client = SimpleNamespace(
        engine_core=SimpleNamespace(call_utility_all_async=call),
        model_config=SimpleNamespace(served_model_name=model),
    )
    asyncio.run(metrics.publish(client))


def test_each_count_of_each_engine_is_published_once():
    first, second = Engine(0), Engine(1)
    second.step()
    for steps in (2, 0, 1):
        for _ in range(steps):
            first.step()
        publish("once", first, second)

    def value(series, engine="0", **labels):
        labels |= {"model_name": "once", "engine": engine}
        return REGISTRY.get_sample_value(f"vllm_accel:{series}_total", labels)

    assert value("steps", role="target", mode="piecewise") == 3
    assert value("fallbacks", reason="prefill") == value("depth_steps", depth="3") == 3
    assert (value("target_tokens", kind="real"), value("target_tokens", kind="padding")) == (15, 9)
    assert value("drafts_verified", source="lookup") == 9
    assert value("drafts_accepted", source="lookup") == 4
    assert (value("host_waits"), value("host_waits", engine="1")) == (3, 1)


def test_a_failed_fetch_is_logged_and_not_raised():
    client = Mock()
    client.engine_core.call_utility_all_async = AsyncMock(side_effect=Exception("shutting down"))
    with patch.object(metrics, "logger") as logger:
        asyncio.run(metrics.publish(client))
    assert "shutting down" in str(logger.warning.call_args)


@pytest.mark.parametrize(
    ("log_stats", "worker", "fetches"), [(True, "ours", 1), (False, "ours", 0), (True, "other", 0)]
)
def test_only_our_worker_is_asked_and_only_with_statistics_on(log_stats, worker, fetches):
    client, fetch = Mock(log_stats=log_stats), AsyncMock()
    client.vllm_config.parallel_config.worker_cls = worker
    with patch.object(AsyncLLM, "do_log_stats", AsyncLLM.do_log_stats):
        front_end_compat.publish_with_log_stats(fetch, "ours")
        asyncio.run(AsyncLLM.do_log_stats(client))
    client.logger_manager.log.assert_called_once()
    assert fetch.await_count == fetches


def test_the_dashboard_and_the_manual_name_real_series_and_labels():
    engine = Engine(0)
    engine.step()
    publish("dashboard", engine)
    real = {
        sample.name: set(sample.labels)
        for family in REGISTRY.collect()
        for sample in family.samples
        if re.fullmatch(r"vllm_accel:\w+_total", sample.name)
    }
    dashboard = (ROOT / "examples" / "grafana-dashboard.json").read_text()
    for text in (dashboard, (ROOT / "docs" / "metrics.md").read_text()):
        assert set(re.findall(r"vllm_accel:\w+", text)) == set(real)
    for panel in json.loads(dashboard)["panels"]:
        (target,) = panel["targets"]
        terms = re.findall(r"sum(?: by \((.*?)\))? \(rate\((.*?)\{(.*?)\}", target["expr"])
        assert len(terms) == target["expr"].count("rate(") > 0
        for grouping, series, matchers in terms:
            labels = re.findall(r"\w+", grouping) + re.findall(r"(\w+)=", matchers)
            assert set(labels) <= real[series], panel["title"]


def table(*roles):
    with patch.object(startup, "logger") as logger:
        startup.log_table("npu:0", "eagle", roles, max_num_seqs=8)
    level, text, body = logger.log.call_args.args
    return level, [" ".join(line.split()) for line in (text % body).splitlines()]


def test_the_table_gives_each_downgrade_once_with_its_cure():
    cost = CaptureCost(3 << 20, 1.5)
    table()  # drops what other tests' parts have noted
    startup.note_no_round("attention backend FLASHINFER")
    level, lines = table(
        startup.Role("target", Coverage("FULL", 5, 4, 64), cost),
        startup.Role("draft_decode", Coverage("NONE", 0, 0, 0), CaptureCost()),
    )
    assert level == logging.WARNING
    assert "target FULL 5 1-4 1-64 3 MiB 1.5 s" in lines
    assert "draft_decode eager 0 - - 0 MiB 0.0 s" in lines
    for cause, hint in {
        "target has no full graph for 5 to 8 requests": "--max-num-seqs",
        "draft_decode runs eagerly": "enforce_eager",
        "no round graph: attention backend FLASHINFER": "--attention-backend",
    }.items():
        assert hint in lines[lines.index(f"downgrade: {cause}") + 1]

    level, lines = table(
        startup.Role("target", Coverage("FULL", 5, 8, 64), cost),
        startup.Role("draft_decode", Coverage("FULL", 5, 4, 4), cost, widest=4),
    )
    assert (level, lines[-1]) == (logging.INFO, "no downgrades")
