import asyncio
import inspect
import json
import logging
import re
from math import isnan
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock, patch

import pytest
import yaml
from prometheus_client import REGISTRY
from vllm.config import CUDAGraphMode
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics import loggers
from vllm.v1.spec_decode import metrics as spec_decode_metrics

from vllm_accel.compat import front_end as front_end_compat
from vllm_accel.config.gains import HOST_PLANNED_ATTENTION
from vllm_accel.config.options import SpeculationOptions
from vllm_accel.observability import counters, metrics, startup
from vllm_accel.observability.counters import StepCounters
from vllm_accel.observability.coverage import CaptureCost, Coverage
from vllm_accel.scheduling import speedup
from vllm_accel.scheduling.costs import Load
from vllm_accel.scheduling.policy import DepthPolicy
from vllm_accel.scheduling.shape import NO_DRAFTS, DraftShape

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
        self.counters.tree(8)
        self.counters.tokens(5, 8)
        self.counters.host_wait()

    def answer(self):
        sources = {"lookup": {"drafts": 9, "accepted": 4}}
        samples = self.increments.take({**self.counters.as_dict(), "draft_sources": sources})
        return json.loads(
            json.dumps([(self.index, samples, self.counters.decode_steps())])
        )  # tuples arrive as lists


def publish(model, *engines, times=None):
    answers = {"collective_rpc": [engine.answer() for engine in engines], "accel_speedup": times}
    call = AsyncMock(side_effect=lambda method, *_: answers[method])
    options = SpeculationOptions(auto_depth=times is not None).added_to({})
    client = SimpleNamespace(
        engine_core=SimpleNamespace(call_utility_all_async=call),
        vllm_config=SimpleNamespace(additional_config=options),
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


def test_the_gauges_and_the_log_line_cover_the_last_interval():
    engine = Engine(0)

    def interval(fast, slow, times):
        engine.step()  # a prefill, which counts for neither
        for step in range(fast + slow):
            engine.counters.depth(3)
            if step < slow:
                engine.counters.fallback("batch beyond the capture plan")
        with patch.object(metrics, "logger") as logger:
            publish("gauges", engine, times=[times])
        labels = {"model_name": "gauges", "engine": "0"}
        values = [REGISTRY.get_sample_value(f"vllm_accel:{n}", labels) for n in metrics.GAUGES]
        return values, [call.args[0] % call.args[1:] for call in logger.info.call_args_list]

    assert interval(5, 0, (6.0, 2.0))[0] == [3, 1]
    values, (line,) = interval(3, 1, (9.0, 4.0))
    assert values == [1.5, 0.75] and "speed-up: 1.50x, Fast path: 75.0%" in line
    values, lines = interval(0, 0, (9.0, 4.0))
    assert all(map(isnan, values)) and not lines


def test_only_decode_steps_are_logged_as_off_the_fast_path():
    engine = Engine(0)
    with patch.object(counters, "logger") as logger:
        for reason in ("prefill", "LoRA", "LoRA"):
            engine.counters.fallback(reason)
    assert [call.args[1] for call in logger.info.call_args_list] == ["LoRA"]


def test_the_speedup_weighs_steps_by_their_time():
    totals, deep = speedup.SpeedupTotals(), DraftShape.chain(3)
    totals.add({NO_DRAFTS: 1.0, deep: 1.5}, deep, tokens_each=3.0)
    totals.add({NO_DRAFTS: 4.5, deep: 9.0}, NO_DRAFTS, tokens_each=1.0)
    totals.add({NO_DRAFTS: speedup.NO_TIME, deep: 1.0}, deep, tokens_each=4.0)  # never timed
    assert totals.seconds_at_depth_0 / totals.seconds == 7.5 / 6


@pytest.mark.parametrize(
    ("draft_cost", "accepted_in_ten", "lines"), [(0.3, 0, 1), (2.0, 8, 0), (0.3, 8, 0)]
)
def test_only_a_useless_drafter_is_named_and_only_once(draft_cost, accepted_in_ten, lines):
    policy = DepthPolicy(1, {NO_DRAFTS: [(10, 1.0)], DraftShape.chain(1): [(10, 1 + draft_cost)]})
    warning = speedup.RareAcceptanceWarning("some/drafter")
    with patch.object(speedup, "logger") as logger:
        for _ in range(3 * speedup.LONG_STAY_STEPS):
            if policy.choose(Load(10, 100)).depth:
                policy.acceptance.observe({(1, 1): accepted_in_ten, (1, 0): 10 - accepted_in_ten})
            warning.observe(policy.shape, policy.acceptance)
    assert (policy.shape == NO_DRAFTS) == (accepted_in_ten / 10 < draft_cost)
    assert logger.warning.call_count == lines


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


def test_the_examples_and_the_manual_name_real_series_and_labels():
    engine = Engine(0)
    engine.step()
    publish("dashboard", engine, times=[(1.0, 1.0)])
    real = {
        sample.name: set(sample.labels)
        for family in REGISTRY.collect()
        for sample in family.samples
        if sample.name.startswith("vllm_accel:") and not sample.name.endswith("_created")
    }
    dashboard = (ROOT / "examples" / "grafana-dashboard.json").read_text()
    for text in (dashboard, (ROOT / "docs" / "metrics.md").read_text()):
        assert set(re.findall(r"vllm_accel:\w+", text)) == set(real)

    (group,) = yaml.safe_load((ROOT / "examples" / "prometheus-alerts.yaml").read_text())["groups"]
    targets = [target for panel in json.loads(dashboard)["panels"] for target in panel["targets"]]
    vllms = inspect.getsource(loggers) + inspect.getsource(spec_decode_metrics)
    for query in (each["expr"] for each in (*targets, *group["rules"])):
        terms = re.findall(r"(?:by \(([^)]*)\) \(rate\()?(vllm\w*:\w+)(?:\{(.*?)\})?", query)
        assert terms, query
        for grouping, series, matchers in terms:
            if series.startswith("vllm:"):
                assert f'"{re.sub("_(total|bucket)$", "", series)}"' in vllms, query
            else:
                labels = re.findall(r"\w+", grouping) + re.findall(r"(\w+)!?=", matchers)
                assert set(labels) <= real[series], query


def table(*roles, reason=None):
    with patch.object(startup, "logger") as logger:
        startup.log_table("npu:0", "eagle", roles, 8, reason)
    level, text, body = logger.log.call_args.args
    return level, [" ".join(line.split()) for line in (text % body).splitlines()]


def test_the_table_gives_each_downgrade_once_with_its_cure():
    cost = CaptureCost(3 << 20, 1.5)
    table()  # drops what other tests' parts have noted
    level, lines = table(
        startup.Role("target", Coverage("FULL", 5, 4, 64), cost),
        startup.Role("draft_decode", Coverage("NONE", 0, 0, 0), CaptureCost()),
        reason=HOST_PLANNED_ATTENTION.named("attention backend FLASHINFER"),
    )
    assert level == logging.WARNING
    assert "target FULL 5 1-4 1-64 3 MiB 1.5 s" in lines
    assert "draft_decode eager 0 - - 0 MiB 0.0 s" in lines
    assert lines[3] == "fast path: off (attention backend FLASHINFER)"
    assert "--attention-backend" in lines[4]
    for cause, hint in {
        "target has no full graph for 5 to 8 requests": "--max-num-seqs",
        "draft_decode runs eagerly": "enforce_eager",
    }.items():
        assert hint in lines[lines.index(f"downgrade: {cause}") + 1]

    level, lines = table(
        startup.Role("target", Coverage("FULL", 5, 8, 64), cost),
        startup.Role("draft_decode", Coverage("FULL", 5, 4, 4), cost, widest=4),
    )
    assert (level, lines[3], lines[-1]) == (logging.INFO, "fast path: on", "no downgrades")
